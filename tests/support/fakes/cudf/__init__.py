"""Stands in for cuDF, which cannot run without a GPU: its options, and a frame with the parts that Dask looks for."""

import os

from cudf.core.frame import Frame

_options = {
    "spill": os.environ.get("CUDF_SPILL") == "on",
    "spill_device_limit": int(os.environ.get("CUDF_SPILL_DEVICE_LIMIT", 0)) or None,
}
set_option = _options.__setitem__
get_option = _options.__getitem__


class DataFrame(Frame):
    pass


Series = BaseIndex = Index = RangeIndex = MultiIndex = DataFrame

"""The versions on which a job's nodes must agree."""

from __future__ import annotations

import sys

import dask
import distributed

from curator_cluster import __version__


def of_this_process() -> dict[str, str]:
    return {
        "Python": "{}.{}".format(*sys.version_info),
        "dask": dask.__version__,
        "distributed": distributed.__version__,
        "curator-cluster": __version__,
    }

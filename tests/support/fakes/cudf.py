"""Stands in for cuDF, which cannot run without a GPU: only its options."""

_options = {"spill": False}
set_option = _options.__setitem__
get_option = _options.__getitem__

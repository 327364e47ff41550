"""Runs in the node's agent: starts Dask's processes, replaces them and stops them. It imports no Dask."""

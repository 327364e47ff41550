"""The code that runs on each node, in the guard and the agent. It imports no Dask or CUDA. Start at agent.py."""

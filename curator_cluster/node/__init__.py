"""What runs on each node. Nothing here imports Dask or CUDA. Start reading at agent.py."""

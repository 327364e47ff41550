"""The Dask engine. Each folder holds the code of one process.

launch/      the node's agent, which starts the others through program.py and imports no Dask
scheduler/   the scheduler, on rank 0
pool/        each node's pool of Nannies, and its fork server
worker/      each worker
client/      the user's script
patches/     changes to Dask and Tornado that several of these apply
"""

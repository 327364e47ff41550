"""`SLURMCluster`: dask-jobqueue's interface on `Cluster(scheduler="here")`. See docs/cluster.md."""

from cudf.core.abc import Serializable
from distributed.protocol import dask_deserialize, dask_serialize

dask_serialize.register(Serializable, Serializable.host_serialize)
dask_deserialize.register(Serializable, Serializable.host_deserialize)

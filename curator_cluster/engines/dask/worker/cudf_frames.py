"""Lets a GPU worker read the cuDF frames that any client sends.

While cuDF spills, dask-cuda leaves cuDF's own format unregistered, so that workers pickle their frames. But a script
that has not imported dask-cuda still sends that format, as in `client.scatter`.
"""

from __future__ import annotations

from distributed import Worker, WorkerPlugin
from distributed.protocol import dask_deserialize
from distributed.protocol.cuda import cuda_deserialize


class ReadCudfFormat(WorkerPlugin):
    name = "curator-cluster-cudf"

    def setup(self, worker: Worker) -> None:
        for registry in (dask_deserialize, cuda_deserialize):
            registry.register_lazy("cudf", _register_readers)


def _register_readers() -> None:
    from cudf.core.abc import Serializable

    dask_deserialize.register(Serializable, Serializable.host_deserialize)
    cuda_deserialize.register(Serializable, Serializable.device_deserialize)

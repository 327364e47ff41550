"""TLS beside busy threads. benchmarks/transfers.py has the speed; here the bytes and the interpreter stay intact."""

import pytest

from support import environments
from support.gpu import rig
from support.harness import HOLDING

HAS_IT = """
    def has_it():
        from tornado.iostream import SSLIOStream
        return SSLIOStream.read_from_fd.__name__ == "read_records"
"""
EVERYWHERE = """
    import hashlib, threading
    client = Client()
    assert has_it() and client.run_on_scheduler(has_it)
    assert all(client.run(has_it).values()) and all(client.run(has_it, nanny=True).values())

    def spin():
        sys.is_busy = True
        threading.Thread(target=lambda: all(sys.is_busy for _ in iter(int, 1)), daemon=True).start()

    client.run(spin)
    first, second = client.nthreads()
    data = os.urandom(20_000_001)
    there = client.submit(bytes, client.scatter(data, workers=[first]), workers=[second])
    assert there.result() == data
    client.run(lambda: setattr(sys, "is_busy", False))
    assert {sys.getswitchinterval(), *client.run(sys.getswitchinterval).values()} == {0.005}
"""


@pytest.mark.parametrize("kind", ["forked", "spawned", "oldest Dask", "GPU"])
def test_every_process_of_a_job_has_it_and_moves_data_whole(box, kind):
    if kind == "GPU":
        rig(box)
    elif kind == "oldest Dask":
        box.use(environments.build("oldest"))
    flags = ["--gpus", 2] if kind == "GPU" else ["--workers", 2, "--fork", "off" if kind == "spawned" else "on"]
    assert "does not fit" not in box.run(HAS_IT + EVERYWHERE, *flags).exits(0).stderr


def test_a_client_from_outside_has_it_however_it_joins(box):
    job = box.run(HOLDING, "--workers", 1).says("holding")
    plain = box.script(HAS_IT + "    Client(); print(has_it(), len(Client.current().preloads))")
    connects = box.script(HAS_IT + "    import curator_cluster; curator_cluster.connect(); print(has_it())")
    twice = 'eval "$(curator-cluster env)" && eval "$(curator-cluster env)" && python "$0"'
    for client, preloads in ((box.start("bash", "-c", twice, plain), 1), (box.cli("exec", "--", "python", plain), 2)):
        assert (client.exits(0).stdout, "reload" in client.stderr) == (f"True {preloads}\n", False)
    assert box.start("python", connects).exits(0).stdout == "True\n"
    box.release()
    job.exits(0)

"""TLS beside busy threads. benchmarks/transfers.py has the speed; here the bytes and the interpreter stay intact."""

import asyncio
import contextlib
import os
import socket
import ssl
import sys
import threading
from pathlib import Path

import pytest
from distributed import Security
from tornado.iostream import SSLIOStream, StreamClosedError

from curator_cluster.engines.dask.patches import quick_tls
from curator_cluster.engines.dask.patches.quick_tls import RECORD


@pytest.fixture
def installed(monkeypatch):
    for name in ("read_from_fd", "write_to_fd"):
        monkeypatch.setattr(SSLIOStream, name, getattr(SSLIOStream, name))
    quick_tls.install()


@contextlib.asynccontextmanager
async def connected():
    security, (one, other) = Security.temporary(), socket.socketpair()
    client = security.get_connection_args("worker")["ssl_context"].wrap_socket(one, do_handshake_on_connect=False)
    listener = security.get_listen_args("worker")["ssl_context"]
    server = listener.wrap_socket(other, server_side=True, do_handshake_on_connect=False)
    ends = SSLIOStream(client), SSLIOStream(server)
    await asyncio.gather(*(end.wait_for_handshake() for end in ends))
    try:
        yield ends
    finally:
        for end in ends:
            end.close()


def play(scene):
    async def run():
        async with connected() as ends:
            await scene(*ends)

    asyncio.run(asyncio.wait_for(run(), 120))


def test_one_read_takes_all_records_that_have_arrived(installed):
    async def scene(sender, receiver):
        data, buffer = os.urandom(4 * RECORD + 1), memoryview(bytearray(9 * RECORD))
        sender.socket.sendall(data)
        assert buffer[: receiver.read_from_fd(buffer)] == data
        assert receiver.read_from_fd(buffer) is None

    play(scene)


@pytest.mark.parametrize("size", [1, RECORD, RECORD + 1, 2 * RECORD, 3 * RECORD - 1, 10_000_001])
def test_a_read_takes_its_own_bytes_and_leaves_the_next_message(installed, size):
    async def scene(sender, receiver):
        data, buffer = os.urandom(size), bytearray(size)
        await asyncio.gather(receiver.read_into(buffer), sender.write(data + b"next"))
        assert (buffer, await receiver.read_bytes(4)) == (data, b"next")

    play(scene)


@pytest.mark.parametrize("fault", ["hung up", "forged record"])
def test_a_message_that_breaks_off_fails_its_read(installed, fault):
    async def scene(sender, receiver):
        sender.socket.sendall(os.urandom(3 * RECORD))
        if fault == "hung up":
            sender.close()
        else:
            os.write(sender.socket.fileno(), b"\x17\x03\x03\x40\x11" + os.urandom(RECORD + 17))
        with pytest.raises((StreamClosedError, ssl.SSLError)):
            await receiver.read_into(bytearray(4 * RECORD))
        assert receiver.closed()

    play(scene)


@pytest.fixture
def hurry():
    before = sys.getswitchinterval()
    yield quick_tls.Hurry()
    sys.setswitchinterval(before)


def microseconds():
    return round(sys.getswitchinterval() * 1e6)


@pytest.mark.parametrize("usual", [0.005, 0.001, 0.0001, 0.00025, 0.3, 1e-5])
def test_the_users_interval_comes_back_exactly(hurry, usual):
    sys.setswitchinterval(usual)
    before = microseconds()
    for _ in range(100):
        with hurry:
            assert microseconds() == 10
    assert microseconds() == before


def test_an_interval_that_a_task_sets_meanwhile_stays(hurry):
    with hurry:
        sys.setswitchinterval(0.5)
    assert microseconds() == 500_000


def test_the_last_of_two_event_loops_restores_the_interval(hurry):
    is_inside, may_leave = threading.Event(), threading.Event()

    def other_loop():
        with hurry:
            is_inside.set()
            may_leave.wait(120)

    other = threading.Thread(target=other_loop)
    with hurry:
        other.start()
        assert is_inside.wait(120)
    assert microseconds() == 10
    may_leave.set()
    other.join()
    assert microseconds() == 5000


def test_a_process_that_is_forked_meanwhile_has_the_usual_interval(hurry):
    with hurry:
        if not (child := os.fork()):
            os._exit(microseconds() != 5000)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="timer slack is Linux's")
def test_the_threads_timers_are_exact_only_meanwhile(hurry):
    slack = Path(f"/proc/{threading.get_native_id()}/timerslack_ns")
    before = slack.read_text()
    with hurry:
        assert slack.read_text() == "1\n"
    assert slack.read_text() == before

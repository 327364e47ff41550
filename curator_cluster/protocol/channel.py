"""JSON lines over a stream: between nodes, between a node and its Dask processes, and from the commands."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import socket
import ssl
import typing
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from curator_cluster import records
from curator_cluster.protocol import credentials, timeouts

LONGEST_LINE = 2**22
T = TypeVar("T")


@dataclass
class Done:
    """The reply that says nothing more. Any other reply can be read as one."""


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    @classmethod
    async def over(cls, connected: socket.socket) -> Link:
        return cls(*await asyncio.open_connection(sock=connected, limit=LONGEST_LINE))

    def send(self, message: object) -> None:
        self.write(pack(message))

    def write(self, line: bytes) -> None:
        if not self.writer.is_closing():
            self.writer.write(line)

    async def receive(self, kinds: Any) -> Any:
        """The next message of `kinds`, a class or a union. None once the other side is gone or talks nonsense."""
        try:
            message = None
            while message is None:
                message = unpack(await self.reader.readline(), kinds)
        except (OSError, ValueError, RecursionError):
            return None
        return message

    async def splice(self, dialling: Awaitable[tuple[asyncio.StreamReader, asyncio.StreamWriter]]) -> None:
        """Pass bytes between this connection and another, until one of them ends."""

        async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.suppress(OSError), contextlib.closing(writer):
                while data := await reader.read(2**16):
                    writer.write(data)
                    await writer.drain()

        with contextlib.suppress(OSError):
            reader, writer = await dialling
            await asyncio.gather(copy(self.reader, writer), copy(reader, self.writer))

    def close(self) -> None:
        self.writer.close()

    def abort(self) -> None:
        self.writer.transport.abort()


def pack(message: object, op: str = "") -> bytes:
    return json.dumps({"op": op or _op(type(message)), **records.to_json(message)}).encode() + b"\n"


def unpack(line: bytes, kinds: Any) -> Any:
    """None for a message of another kind, as a later release may send. Raises ValueError for a damaged one."""
    content = json.loads(line)
    if not isinstance(content, dict) or not isinstance(content.get("op"), str):
        raise ValueError("not a message")
    kind = _by_op(kinds).get(content["op"])
    return records.from_json(kind, content) if kind else None


def _op(kind: type) -> str:
    return str(getattr(kind, "OP", kind.__name__.lower()))


@functools.cache
def _by_op(kinds: Any) -> dict[str, type]:
    return {_op(kind): kind for kind in typing.get_args(kinds) or [kinds]}


async def dial(
    address: tuple[str, int], tls: ssl.SSLContext, opening: object
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect to a job's rank 0, for a request after which the connection stays open."""
    dialling = asyncio.open_connection(*address, ssl=tls, server_hostname="", limit=LONGEST_LINE)
    reader, writer = await asyncio.wait_for(dialling, timeouts.HANDSHAKE)
    writer.write(pack(opening))
    return reader, writer


def ask(address: tuple[str, int], key_file: Path, request: object, reply: type[T], timeout: float = 3) -> T:
    """Put one request to a job's rank 0. Raises OSError if it does not answer, and ValueError for nonsense."""
    tls = credentials.context(key_file, server=False)
    with socket.create_connection(address, timeout) as plain, tls.wrap_socket(plain) as stream:
        stream.sendall(pack(request))
        with stream.makefile("rb") as lines:
            line = lines.readline()
    if not line.endswith(b"\n"):
        raise ConnectionResetError("the first node closed the connection")
    return records.from_json(reply, json.loads(line))

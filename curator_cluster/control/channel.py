"""JSON lines over a stream: between nodes, between a node and its helpers, and from the commands."""

from __future__ import annotations

import asyncio
import json
import socket
from pathlib import Path

from curator_cluster.control import credentials
from curator_cluster.files import Json

LONGEST_LINE = 2**22


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.missed = 0  # pings that went by with nothing heard

    @classmethod
    async def over(cls, connected: socket.socket) -> Link:
        return cls(*await asyncio.open_connection(sock=connected, limit=LONGEST_LINE))

    def send(self, op: str, **fields: object) -> None:
        if not self.writer.is_closing():
            self.writer.write(encode(op, **fields))

    async def receive(self) -> Json | None:
        """The next message, or None once the other side is gone or talks nonsense."""
        try:
            message = json.loads(await self.reader.readline())
        except (OSError, ValueError, RecursionError):
            return None
        self.missed = 0
        return message if isinstance(message, dict) and "op" in message else None

    def close(self) -> None:
        self.writer.close()

    def abort(self) -> None:
        self.writer.transport.abort()


def encode(op: str, **fields: object) -> bytes:
    return json.dumps({"op": op, **fields}).encode() + b"\n"


def ask(state: Json, key_file: Path, op: str, timeout: float = 3) -> Json:
    """Put one request to the rank 0 that `state` describes. Raises OSError if it does not answer."""
    tls = credentials.context(key_file, server=False)
    host, port = state["control"]
    with socket.create_connection((host, port), timeout) as plain, tls.wrap_socket(plain) as stream:
        stream.sendall(encode(op))
        with stream.makefile("rb") as lines:
            line = lines.readline()
    if not line.endswith(b"\n"):
        raise ConnectionResetError("rank 0 closed the connection")
    reply: Json = json.loads(line)
    return reply

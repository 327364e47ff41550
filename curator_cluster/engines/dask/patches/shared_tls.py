"""TLS that is set up once per node. Left to Dask and Tornado, it doubles what a worker costs to start."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import ssl
from typing import Any

from distributed import Security

from curator_cluster.files import Json


class SharedSecurity(Security):
    """Dask builds a new context for every server, and several per worker. One of each kind will do."""

    __slots__ = getattr(Security, "__slots__", ())  # Dask finds its fields by this name

    def get_connection_args(self, role: str) -> Json:
        return dict(_arguments("get_connection_args", role))

    def get_listen_args(self, role: str) -> Json:
        return dict(_arguments("get_listen_args", role))


@functools.cache
def _arguments(method: str, role: str) -> Any:
    arguments = getattr(Security(), method)(role)
    if method == "get_listen_args" and arguments["ssl_context"]:
        arguments["ssl_context"].num_tickets = 0  # Dask never resumes a session
    return arguments


def load_system_certificates() -> None:
    """Tornado 6.6 parses them all at a process's first connection, and then uses the job's instead."""
    load = getattr(importlib.import_module("tornado.netutil"), "_client_ssl_defaults", None)
    if callable(load):
        load()


def rehearse() -> None:
    """One handshake in memory, so that forked workers inherit the contexts and OpenSSL's lookups."""
    load_system_certificates()
    if not os.path.exists(Security().tls_ca_file):  # rank 0 has yet to hand the key over
        return
    security, there, back = SharedSecurity(), ssl.MemoryBIO(), ssl.MemoryBIO()
    client = security.get_connection_args("worker")["ssl_context"].wrap_bio(back, there)
    server = security.get_listen_args("worker")["ssl_context"].wrap_bio(there, back, server_side=True)
    for side in (client, server, client, server):
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()

"""A job with no command: hold the cluster, and serve JupyterLab on rank 0 if it is installed."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import http.client
import importlib.util
import json
import os
import secrets
import socket
import ssl
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from curator_cluster import files
from curator_cluster.background import off_loop
from curator_cluster.coordinator.service import CoordinatorService
from curator_cluster.engines import registry
from curator_cluster.errors import Cause, Outcome, Problem, State, how_ended
from curator_cluster.jobdir.job import absolute
from curator_cluster.jobdir.state import AttemptSnapshot, NotebookInfo
from curator_cluster.machine import network
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Node
from curator_cluster.protocol import timeouts
from curator_cluster.render import cluster_text

# An image's own Jupyter configuration may turn the token off. This is read in its place, so no argument
# list shows the token. Nor may the log: jupyter-server-proxy writes whole addresses to it.
CONFIG = """
import logging

c.IdentityProvider.token = token
c.PasswordIdentityProvider.hashed_password = ""

def record(*args, make=logging.getLogRecordFactory(), **kwargs):
    made = make(*args, **kwargs)
    if token in f"{made.msg}{made.args}":
        made.msg, made.args = made.getMessage().replace(token, "..."), ()
    return made

logging.setLogRecordFactory(record)
"""
# The dashboard's link has to follow base_url, which the user's configuration may set after this is read.
LINK_CONFIG = """
import os
from jupyter_server.serverapp import ServerApp

def set_link(change=None, os=os, server=ServerApp.instance()):
    os.environ["DASK_DISTRIBUTED__DASHBOARD__LINK"] = server.base_url + "proxy/{port}/status"

set_link()
ServerApp.instance().observe(set_link, "base_url")
"""


class Jupyter:
    def __init__(self, host: str, port: int) -> None:
        self.host, self.port, self.token = host, port, secrets.token_hex(24)
        self.base_url, self.secure = "/", False

    def has_started(self, runtime: Path) -> bool:
        """JupyterLab writes its file once it holds the port. Before that, the token could go to a stranger."""
        for file in runtime.glob("jpserver-*.json"):
            if server := files.read_json(file):
                self.base_url, self.secure = server["base_url"], server["secure"]
                with contextlib.suppress(OSError):
                    socket.create_connection((self.host, self.port), timeout=5).close()
                    return True
        return False

    def get(self, path: str) -> Any:
        """None if JupyterLab does not answer. urllib would send the token through the site's proxy."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=5)
        if self.secure:  # the user's certificate is for some other name than our own child's address
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(self.host, self.port, timeout=5, context=tls)
        with contextlib.closing(connection), contextlib.suppress(OSError, ValueError, http.client.HTTPException):
            url = f"{self.base_url}{path}?no_track_activity=1"
            connection.request("GET", url, headers={"Authorization": f"token {self.token}"})
            response = connection.getresponse()
            return json.load(response) if response.status == 200 else None
        return None

    def idle_for(self) -> float:
        status, kernels = self.get("api/status"), self.get("api/kernels")
        if not status or any(kernel["execution_state"] == "busy" for kernel in kernels or ()):
            return 0
        last = datetime.datetime.fromisoformat(status["last_activity"].replace("Z", "+00:00"))
        return time.time() - last.timestamp()


async def serve(
    node: Node, coordinator: CoordinatorService, commands: Commands, added: Mapping[str, str], address: str
) -> None:
    settings, jupyter = node.settings, None
    jupyterlab = await off_loop(importlib.util.find_spec, "jupyterlab")
    if jupyterlab and not settings.lease:
        host = address if settings.notebook_listen == "interface" else network.LOOPBACK
        ports = None if host == network.LOOPBACK else settings.ports
        jupyter = Jupyter(host, settings.notebook_port or network.free_port(host, ports))
        coordinator.description.notebook = await _start(node, coordinator.description, commands, added, jupyter)
    elif not settings.lease:
        install = "pip install 'curator-cluster[notebook]'"
        node.console.say(f"JupyterLab is not installed ({install}), so there is no notebook")
    await node.tasks.within(timeouts.FILE, coordinator.save())
    variable = "RAY_ADDRESS" if settings.active_engine is registry.RAY else "SCHEDULER_ADDRESS"
    node.console.say(f"{variable}={added[variable]}")
    token = jupyter.token if jupyter and os.isatty(2) else None  # a terminal is not a log
    node.console.say(cluster_text.how_to_connect(coordinator.snapshot(), str(node.layout.job_dir), token))
    coordinator.hold_cluster(jupyter.idle_for if jupyter else None)


async def _start(
    node: Node, job: AttemptSnapshot, commands: Commands, added: Mapping[str, str], jupyter: Jupyter
) -> NotebookInfo:
    runtime = node.scratch.short / "j"  # its files hold the token, SQLite hangs on NFS, and a socket's path is short
    is_dask = node.settings.active_engine is registry.DASK  # Ray's dashboard has a token of its own
    proxied = is_dask and bool(await off_loop(importlib.util.find_spec, "jupyter_server_proxy"))
    argv, environ = await off_loop(_configure, node, jupyter, runtime, proxied and bool(job.dashboard))
    log = await node.logs.open(node.layout.log_dir / "jupyter.log")
    with open(os.devnull) as nothing, node.logs.pipe(node.environ, log.write) as output:
        streams = {0: nothing.fileno(), 1: output, 2: output}
        child = await commands.spawn("JupyterLab", argv, {**added, **environ}, streams)

    async def watch() -> None:
        if status := await child.wait():
            raise Problem(f"JupyterLab on {node.label} {how_ended(status)}.", await node.logs.quote(log))
        node.end(Outcome(State.SUCCEEDED, 0, "the job was ended by quitting JupyterLab.", cause=Cause.COMMAND))

    async def until_started() -> None:
        while not await off_loop(jupyter.has_started, runtime):
            await asyncio.sleep(0.1)

    node.tasks.start(watch())
    try:
        await asyncio.wait_for(until_started(), node.settings.start_timeout)
    except asyncio.TimeoutError:
        raise Problem(f"JupyterLab on {node.label} did not answer in time.", await node.logs.quote(log)) from None
    return NotebookInfo(
        host=jupyter.host,
        port=jupyter.port,
        node=node.placement.name,
        proxied=proxied,
        base_url=jupyter.base_url,
        secure=jupyter.secure,
    )


def _configure(node: Node, jupyter: Jupyter, runtime: Path, links_dashboard: bool) -> tuple[list[str], dict[str, str]]:
    """Write its files. Returns its command line, and its own variables."""
    settings = node.settings
    runtime.mkdir(mode=0o700)
    if node.layout.attempt.key.exists():  # else the directory cannot keep a secret
        files.publish(node.layout.attempt.token, jupyter.token.encode(), mode=0o600)
    config = f"token = {jupyter.token!r}{CONFIG}{LINK_CONFIG if links_dashboard else ''}"
    files.publish(runtime / "config.py", config.encode(), mode=0o600)
    environ = {"JUPYTER_RUNTIME_DIR": str(runtime)}
    if not os.access(os.path.expanduser("~"), os.W_OK):
        environ["HOME"] = str(runtime)
    options = {
        "config": runtime / "config.py",
        "ServerApp.ip": jupyter.host,
        "ServerApp.port": jupyter.port,
        "ServerApp.port_retries": 0,
        "ServerApp.sock": "",
        "ServerApp.root_dir": absolute(settings.base_dir) if settings.workdir and settings.base_dir else os.getcwd(),
        "ServerApp.allow_root": True,  # pyxis shows the user as root
        "ServerApp.open_browser": False,
        "NotebookNotary.db_file": ":memory:",
        # On a loopback port, any user of the node could subscribe to a kernel's cells and output.
        "KernelManager.transport": "ipc",
    }
    return [sys.executable, "-m", "jupyterlab", *(f"--{name}={value}" for name, value in options.items())], environ

"""What rank 0 does once its cluster is ready, with any engine: run the command, or hold the cluster for a notebook."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Mapping, Sequence

from curator_cluster import files, text
from curator_cluster.background import off_loop
from curator_cluster.node.commands import Commands
from curator_cluster.node.context import Node
from curator_cluster.protocol.messages import Done, Ended
from curator_cluster.render import cluster_text
from curator_cluster.settings.variables import SHARDS_ERROR

ERROR_BYTES = 4096


async def run_command(
    node: Node,
    commands: Commands,
    argv: Sequence[str],
    added: Mapping[str, str],
    address: str,
    expect_end: Callable[[], None],
) -> None:
    """`added` are the variables that lead to the cluster. `expect_end` tells the engine that its stage is over."""
    coordinator = node.coordinator
    assert coordinator
    await coordinator.announce_running()
    if node.settings.serves_notebook:  # imported late: its HTTP client would slow every job's start
        notebook = await off_loop(importlib.import_module, "curator_cluster.node.notebook")
        await notebook.serve(node, coordinator, commands, added, address)
        return
    for line in cluster_text.how_to_open_dashboard(coordinator.snapshot()):
        node.console.say(line)
    error_file = node.scratch.spill / f"shards-error-{node.stage.generation}"
    outcome = await commands.run("the command", argv, {**added, SHARDS_ERROR: str(error_file)})
    if outcome.exit_code and (error := await off_loop(files.read_start, error_file, ERROR_BYTES)):
        clause = f", after map_shards had raised: {error.removesuffix('.')}"
        outcome = dataclasses.replace(outcome, reason=text.extended(outcome.reason, clause))
    if node.stage.name and not outcome.exit_code:
        expect_end()  # before any node hears of the next stage, and closes its workers
        node.control.report(Done(node.stage.generation))
    else:
        node.control.report(Ended(outcome))

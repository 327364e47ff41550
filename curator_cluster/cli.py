"""The commands. Each imports its work only when called, so that `run` and `--help` start quickly."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import click

from curator_cluster import __version__, environment, plan, settings, text
from curator_cluster.errors import Problem
from curator_cluster.job import INSIDE, Layout
from curator_cluster.platforms import detect


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> None:
        try:
            code = super().invoke(ctx)
        except Problem as problem:
            text.say("\n".join(filter(None, [problem.outcome.detail, str(problem)])))
            code = problem.exit_code
        except KeyboardInterrupt:
            code = 130
        ctx.exit(code or 0)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="curator-cluster")
def main() -> None:
    """Turn an allocation of machines into a Dask or RAPIDS cluster, and run a script on it.

    \b
    Example:
      curator-cluster run -- python pipeline.py
    """


def setting_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Every flag is read as text, so that flags, variables and job files share one parser."""
    for declared in reversed(settings.SETTINGS.values()):
        notes = "; ".join(filter(None, [declared.alias, f"default: {declared.shown_default}"]))
        extras: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if declared.is_switch else {}
        metavar = "[on|off]" if declared.is_switch else "VALUE"
        command = click.option(
            declared.flag, multiple=True, metavar=metavar, help=f"{declared.help} [{notes}]", **extras
        )(command)
    return command


def read_flags(flags: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """A flag that is given twice adds to a list, and otherwise its last value counts."""
    lists = {name for name, declared in settings.SETTINGS.items() if declared.is_list}
    return {name: "\n".join(given) if name in lists else given[-1] for name, given in flags.items() if given}


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("--dry-run", is_flag=True, help="Print the plan and where each value came from; start nothing.")
@setting_flags
@click.argument("words", nargs=-1, metavar="[-- COMMAND...]")
def run(dry_run: bool, words: tuple[str, ...], **flags: tuple[str, ...]) -> int:
    """Start this node's part of the cluster, and on rank 0 run the command.

    Start it once on each node. With no command it serves a notebook. Each flag is also a variable:
    CURATOR_CLUSTER_ and its name.

    \b
    Examples:
      curator-cluster run --workers 4 -- python pipeline.py
      srun --ntasks-per-node=1 curator-cluster run --device gpu -- python pipeline.py
    """
    place = detect.locate(os.environ)
    environ = environment.outside_any_job(os.environ) if INSIDE in os.environ else dict(os.environ)
    environ.pop(detect.PLACEMENT, None)
    chosen = settings.resolve(read_flags(flags), environ, words)
    if not dry_run:
        from curator_cluster.node.main import run as run_node

        code = run_node(chosen, place, environ)
        sys.stdout.flush()
        os._exit(code)  # unloading the interpreter would only keep the job waiting

    plan.check(chosen, place)
    made = plan.make(chosen, place, plan.survey(chosen, place, {**environ, **(chosen.env or {})}))
    click.echo(
        text.table([("setting", "value", "from"), *plan.rows(chosen, place, Layout.of(chosen, place), made)])
    )
    for warning in (*place.warnings, *made.warnings):
        text.say(f"warning: {warning}")
    return 0

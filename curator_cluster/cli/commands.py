"""The commands. Each imports its work only when called, so that `run` and `--help` start quickly."""

from __future__ import annotations

import atexit
import functools
import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from curator_cluster import __version__, plan, settings, text
from curator_cluster.cli import completion
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.job import Layout
from curator_cluster.machine import resources
from curator_cluster.plan import environment, settings_table
from curator_cluster.platforms import detect
from curator_cluster.settings import variables

if TYPE_CHECKING:
    from curator_cluster.jobs.lookup.job_ref import JobRef

LISTED = 50  # the jobs that `list` shows by default

job_argument = click.argument("job", required=False, shell_complete=completion.jobs)
jobs_argument = click.argument("jobs", nargs=-1, metavar="[JOB...]", shell_complete=completion.jobs)
job_option = functools.partial(click.option, metavar="JOB", shell_complete=completion.jobs)
on_option = functools.partial(click.option, "--on", metavar="PLATFORM", shell_complete=completion.platform_list)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order of this file, which has the most used first."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> None:
        try:
            code = super().invoke(ctx)
        except Problem as problem:
            text.say("\n".join(filter(None, [problem.outcome.detail.rstrip(), problem.outcome.reason])))
            code = problem.exit_code
        except KeyboardInterrupt:
            code = 130
        ctx.exit(code or 0)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="curator-cluster")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Turn an allocation of machines into a Dask, RAPIDS or Ray cluster, and run a script on it.

    \b
    Examples:
      curator-cluster run -- python pipeline.py    start a cluster here, and run the script on it
      curator-cluster submit job.yaml --wait       send a job to Slurm or another platform
    """
    text.show_log()
    if ctx.invoked_subcommand != "run":
        # Looking for garbage among the classes of Google's client or Dask's would take half of a short command's time.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    if ctx.invoked_subcommand not in ("run", "exec"):
        resources.raise_open_files()  # an SSH fleet takes a few for each host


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
@click.option("--dry-run", is_flag=True, help="Print each setting and where it came from; start nothing.")
@job_option("--join", help="Add this node to a running job, with that job's settings and no command.")
@setting_flags
@click.argument("argv", nargs=-1, metavar="[-- COMMAND...]")
def run(dry_run: bool, join: str | None, argv: tuple[str, ...], **flags: tuple[str, ...]) -> int:
    """Start a cluster, and run a command on it.

    Start `run` once on each node, as srun does. The command runs once, on the first node. With no command,
    the job serves a notebook. Each flag is also a variable: --memory-limit is CURATOR_CLUSTER_MEMORY_LIMIT.

    \b
    Examples:
      curator-cluster run --workers 4 -- python pipeline.py
      srun --ntasks-per-node=1 curator-cluster run --device gpu -- python pipeline.py
      srun --ntasks-per-node=1 curator-cluster run --join 4711
    """
    nested = environment.is_nested(os.environ)  # then it is on its own, whatever the platform's variables say
    environ = environment.for_nested_run(os.environ) if nested else environment.without_inherited(os.environ)
    placement = detect.locate({} if nested else environ)
    environ.pop(variables.PLACEMENT, None)
    named = environ.pop(variables.JOIN, "") or None
    if (join := named if join is None else join) is not None:
        if dry_run or argv:
            raise BadInput(f"--join only starts workers: leave out {'--dry-run' if dry_run else 'the command'}.")
        if placement.is_extra_task:
            return 0
        from curator_cluster.jobs.join import enter

        resolved, placement, environ = enter(join, read_flags(flags), environ, placement)
    else:
        resolved = settings.resolve(read_flags(flags), environ, argv)
        resolved = (resolved.less_those_of_workers() if placement.is_scheduler_only else resolved).expanded(environ)
        placement = detect.refine(placement, resolved, environ)
    if nested and join is None:
        for warning in environment.nested_run_warnings(os.environ):
            text.say(f"warning: {warning}")
    if not dry_run:
        from curator_cluster.node.main import run as run_node

        code = run_node(resolved, placement, environ)
        sys.stdout.flush()
        os._exit(code)  # unloading the interpreter would only keep the job waiting

    plan.check(resolved, placement)
    made = plan.make(resolved, placement, plan.survey(resolved, placement, {**environ, **(resolved.env or {})}))
    click.echo(
        text.table(
            [
                ("setting", "value", "from"),
                *settings_table.rows(resolved, placement, Layout.of(resolved, placement), made),
            ]
        )
    )
    for warning in (*placement.warnings, *resolved.warnings, *made.warnings.values()):
        text.say(f"warning: {warning}")
    return 0


def found(job: str | None) -> JobRef:
    from curator_cluster.jobs.lookup.search import Search

    return Search(os.environ).find(job)


@main.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@job_option("--again", help="Instead of FILE, run that job's file, settings and code again.")
@on_option(help="slurm, ssh, vertex, skypilot or local; or several, to try in order.")
@job_option("--after", multiple=True, help="Start once JOB has succeeded; fail if it does not.")
@click.option("--set", "sets", multiple=True, metavar="KEY=VALUE", help="Set any key of the file, as in slurm.time=2h.")
@click.option("--from", "from_stage", metavar="STAGE", help="Leave out the stages before this one.")
@click.option("--to", "to_stage", metavar="STAGE", help="Leave out the stages after this one.")
@click.option("--max-running", metavar="N", help="Let at most N jobs of the sweep run at a time.")
@click.option("--sweep", metavar="NAME", help="The jobs that --max-running counts.  [default: those of this file]")
@click.option("--env", "envs", multiple=True, metavar="NAME=VALUE", help="Set an environment variable of the job.")
@click.option("--project", help="Overrides vertex.project.")
@click.option("--region", "regions", metavar="REGIONS", help="Overrides vertex.regions; separated by commas.")
@click.option("--dry-run", is_flag=True, help="Print what would be sent; send nothing.")
@click.option("--wait", is_flag=True, help="Stream the output and exit with the job's code. Ctrl-C detaches.")
@click.option("--json", "as_json", is_flag=True, help="Print only the object of `status --json`.")
def submit(**flags: Any) -> int:
    """Send a job file to Slurm or another platform.

    It prints the job's directory. --on is needed only if the file has the sections of several platforms.
    A file with no such section runs on this machine.

    \b
    Examples:
      curator-cluster submit job.yaml --wait
      curator-cluster submit job.yaml --on skypilot,vertex
      curator-cluster submit merge.yaml --after 4711 --after 4712 --set slurm.time=2h
      curator-cluster submit --again 4711 --env MIN_WORDS=40
    """
    from curator_cluster.cli import submit as submitting

    return submitting.submit(submitting.Flags(**flags))


@main.command()
@jobs_argument
@click.option("--timeout", metavar="TIME", help="Give up after this long, with exit code 124. The jobs go on.")
def wait(jobs: tuple[str, ...], timeout: str | None) -> int:
    """Wait until jobs have ended.

    The exit code is 0, or that of the first job in the list that did not succeed.

    \b
    Example:
      curator-cluster wait 4711 4712 --timeout 2h
    """
    from curator_cluster.cli import wait as waiting

    return waiting.wait([found(job) for job in jobs or [None]], timeout)


@main.command()
@job_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--watch", is_flag=True, help="Print it again every two seconds, until the job ends.")
def status(job: str | None, as_json: bool, watch: bool) -> None:
    """Show a job's state, nodes, workers and tasks.

    JOB is a name from `list`, an id, a job directory or a scheduler file. Without JOB, this command and the
    others take the job in which they run, or else the newest job in `list`.

    \b
    Example:
      curator-cluster status 4711 --watch
    """
    from curator_cluster.cli import status as showing

    showing.show(found(job), as_json=as_json, watch=watch)


@main.command()
@job_argument
@click.option("--errors", is_flag=True, help="Show the tasks that failed instead, grouped by function and error.")
@click.option("--stacks", is_flag=True, help="Show the line that each task is running, even while it holds the GIL.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def tasks(job: str | None, errors: bool, stacks: bool, as_json: bool) -> None:
    """List a job's running tasks, oldest first, with their inputs.

    \b
    Example:
      curator-cluster tasks 4711 --stacks
    """
    from curator_cluster.cli import tasks as listing

    listing.show(found(job), errors=errors, stacks=stacks, as_json=as_json)


@main.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list; of all jobs, unless you give -n.")
@click.option("-n", "--limit", type=click.IntRange(1), metavar="N", help=f"Show only N jobs.  [default: {LISTED}]")
@click.option("-a", "--all", "everything", is_flag=True, help="Show all jobs.")
def list_jobs(as_json: bool, limit: int | None, everything: bool) -> None:
    """List your jobs, newest first.

    It looks in BASE_JOB_DIR, ./curator-jobs and ./nemo-curator-jobs.

    \b
    Example:
      BASE_JOB_DIR=/scratch/jobs curator-cluster list
    """
    from curator_cluster.cli import listing

    listing.show(limit or (None if everything or as_json else LISTED), as_json=as_json)


@main.command()
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@click.option("--node", help="Only the logs of this node, by name or rank.")
@click.option(
    "--role",
    shell_complete=completion.roles,
    help="Only one kind of log: output, scheduler, worker, rank, setup, jupyter or joiner.",
)
@click.option("-n", "--lines", type=click.IntRange(0), metavar="N", help="Only the last N lines of each log.")
def logs(job: str | None, follow: bool, node: str | None, role: str | None, lines: int | None) -> None:
    """Print a job's logs.

    \b
    Example:
      curator-cluster logs --node n2 --role worker -f
    """
    from curator_cluster.cli import logs as reading

    reading.show(found(job), follow=follow, node=node, role=role, lines=lines)


@main.command()
@job_argument
def stop(job: str | None) -> None:
    """End a job, and wait until it has ended.

    \b
    Example:
      curator-cluster stop 4711
    """
    from curator_cluster.cli import wait as waiting

    waiting.stop(found(job))


@main.command()
@job_argument
@click.option("--nodes", required=True, metavar="N", help="The total number of nodes that the job should have.")
def scale(job: str | None, nodes: str) -> None:
    """Change the number of nodes of a running job.

    New nodes are requested from Slurm. A node that is released finishes its tasks first.

    \b
    Example:
      curator-cluster scale 4711 --nodes 8
    """
    from curator_cluster.jobs import live
    from curator_cluster.protocol.messages import ScaleRequest

    request = ScaleRequest(live.node_count("--nodes", nodes))
    click.echo(live.scale(found(job), request))


@main.command()
@jobs_argument
@click.option("--text", "as_text", is_flag=True, help="Print the report as text, and write no page.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and write no page.")
@click.option("-o", "--output", metavar="FILE", help="Write to FILE. The ending .txt or .json sets the format.")
def report(jobs: tuple[str, ...], as_text: bool, as_json: bool, output: str | None) -> None:
    """Report what a job did and cost, and what to ask for next time.

    It writes one HTML page, and prints the page's path. Several jobs give one bill, and a row for each.

    \b
    Examples:
      curator-cluster report 4711 --text
      curator-cluster report curator-jobs/filter-* --output campaign.html
    """
    from curator_cluster.render.report import forms

    if as_text and as_json:
        raise click.UsageError("give --text or --json, not both")
    read, form = forms.read([found(job) for job in jobs or [None]]), "json" if as_json else "text" if as_text else None
    if form and not output:
        click.echo(forms.in_form(read, form), nl=False)
    else:
        click.echo(forms.write(read, output, form))


@main.command()
@click.argument("output", type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def shards(output: str, as_json: bool) -> None:
    """Show what an output folder of map_shards holds, and what made it.

    \b
    Example:
      curator-cluster shards curated/filtered
    """
    from curator_cluster.cli import shards as showing

    showing.show(output, as_json=as_json)


@main.command()
@job_argument
def env(job: str | None) -> None:
    """Print the variables that connect Client() to a running job.

    \b
    Example:
      eval "$(curator-cluster env 4711)"
    """
    from curator_cluster.api import connect

    click.echo(connect.exports(job))


class SplitAtDashes(click.Command):
    """click drops `--`, without which an optional JOB cannot be told from the command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta["argv"] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


@main.command("exec", cls=SplitAtDashes, context_settings={"allow_extra_args": True})
@click.argument("job", required=False, metavar="[JOB] -- COMMAND...", shell_complete=completion.jobs)
@click.option(
    "--restart", is_flag=True, help="Restart the workers first, so that edited modules load. Their data is lost."
)
@click.pass_context
def execute(ctx: click.Context, job: str | None, restart: bool) -> int:
    """Run a command on the cluster of a running job.

    With Dask the command runs on this machine. With Ray it runs on the job's first node, with the job's
    variables. The exit code is the command's.

    \b
    Example:
      curator-cluster exec 4711 --restart -- python pipeline.py
    """
    from curator_cluster.api import connect

    if ctx.args or not ctx.meta["argv"]:
        raise click.UsageError("put -- before the command: curator-cluster exec [JOB] -- COMMAND...")
    return connect.execute(job, ctx.meta["argv"], restart=restart)


@main.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@on_option(help="Check FILE for these platforms; by default, all that it has a section for.")
def doctor(file: Path | None, on: str | None) -> int:
    """Check the settings, this machine and a job file before queueing.

    \b
    Examples:
      curator-cluster doctor job.yaml
      srun --gres=gpu:1 curator-cluster doctor
    """
    from curator_cluster.cli import doctor as examining

    return examining.examine(file, on)


@main.command()
@click.argument("folder", default="scripts", type=click.Path(path_type=Path))
@click.option("--library", is_flag=True, help="Only print the path of the scripts' installed shell library.")
def scripts(folder: Path, library: bool) -> None:
    """Write ready-made Slurm job scripts into FOLDER.

    Their shell library and the container entrypoint come with them. The default FOLDER is ./scripts.

    \b
    Example:
      curator-cluster scripts && sbatch scripts/start-slurm.sh python pipeline.py
    """
    from curator_cluster.cli import scripts as copying
    from curator_cluster.slurm.library import FILE

    for path in [FILE] if library else copying.copy_to(folder):
        click.echo(path)

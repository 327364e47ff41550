"""What the shell offers when Tab is pressed. click itself completes commands, flags and files."""

from __future__ import annotations

import os
import re

import click
from click.shell_completion import CompletionItem

from curator_cluster import platforms
from curator_cluster.jobdir.job import JobDirectory

# The shell inserts a suggestion unquoted. A job with any other name is reached by its path, which the shell does quote.
PLAIN_NAME = re.compile(r"\w[\w.+-]*")


def jobs(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    """The jobs here. No platform is asked, so Tab never waits for one."""
    if "/" in typed or typed.startswith((".", "~")):
        return [CompletionItem(typed, type="file")]
    from curator_cluster.jobs.lookup.search import Search

    fitting = [path for path in Search(os.environ).directories() if path.name.startswith(typed)]
    names = {path.name for path in fitting if PLAIN_NAME.fullmatch(path.name) and JobDirectory(path).exists()}
    return [CompletionItem(name) for name in sorted(names)]


def platform_list(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """The last of several, which commas separate."""
    *chosen, last = typed.split(",")
    return [",".join([*chosen, name]) for name in platforms.NAMES if name.startswith(last) and name not in chosen]


def roles(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from curator_cluster.jobs.log_reader import ROLES

    return [role for role in ROLES if role.startswith(typed)]

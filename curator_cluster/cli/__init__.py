"""The command line: flags, and all that is printed for a person."""

from curator_cluster.cli.commands import main

__all__ = ["main"]

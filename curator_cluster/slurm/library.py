"""The shell library that every batch script sources."""

from __future__ import annotations

from importlib import resources

NAME = "curator-cluster-lib.sh"
FILE = resources.files("curator_cluster.slurm") / NAME

"""Launchers that bring about a fault on one rank of two."""

TWO = ["srun", "-N2"]


def on_rank(rank, shell):
    """A launcher that runs `shell` on one rank before the entrypoint."""
    return [*TWO, "bash", "-c", f'if [ $SLURM_NODEID = {rank} ]; then {shell}; fi; exec "$@"', "-"]

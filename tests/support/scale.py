"""The nodes that Slurm bills, and its queue."""


def held(slurm):
    """The nodes that Slurm bills."""
    return slurm.testbed("run", "sinfo", "-N", "-h", "-t", "allocated,mixed,completing", "-o", "%N").split()


def queue(slurm, *flags):
    return slurm.testbed("run", "squeue", "-h", "-o", "%i", *flags).split()

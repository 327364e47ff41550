"""The lines that `SLURMCluster`'s arguments put into the batch script, with dask-jobqueue's meanings and units."""

from __future__ import annotations

import math
import os
import re
import sys

from curator_cluster.api.jobqueue.arguments import Arguments, refusal
from curator_cluster.platforms.slurm.options import in_directive
from curator_cluster.platforms.slurm.worker_job import OwnLines
from curator_cluster.protocol.reports import NodeInfo
from curator_cluster.settings import values

# Directives with which one request would not bring one node.
REFUSED = {
    r"-a.*|--array\b.*": "each job is one node, so ask for more jobs with scale()",
    r"(-N|--nodes)(?![ =]*1(-1)?(\s|$)).*": "each job is one node, so ask for more jobs with scale()",
    r"-W|--wait": "sbatch would not return",
}


def of(arguments: Arguments, node: NodeInfo) -> OwnLines:
    name, logs, queue = arguments.word("job_name"), arguments.word("log_directory"), arguments.word("queue")
    log = logs and os.path.join(os.path.expanduser(logs).replace("%", "%%"), f"{name or 'worker'}-%J")
    asked = {
        "-J ": name,
        "-e ": log and f"{log}.err",
        "-o ": log and f"{log}.out",
        "-p ": queue,
        "-A ": arguments.word("account"),
        "-n ": "1",
        "--cpus-per-task=": str(arguments.parsed("job_cpu", values.whole(1, 10**5)) or node.cpus),
        "--mem=": arguments.word("job_mem") or _rounded_up(node.memory),
        "-t ": arguments.word("walltime"),
    }
    skipped, extra = arguments.lines("job_directives_skip"), arguments.directives()
    usual = [flag + in_directive(value) for flag, value in asked.items() if value]
    for line in extra:
        if why := next((why for pattern, why in REFUSED.items() if re.fullmatch(pattern, line)), None):
            raise refusal(f"{line!r} in job_extra_directives", why)
    kept = [line for line in usual if not any(word in f"#SBATCH {line}" for word in skipped)]
    prologue = [line.replace("\r\n", "\n") for line in arguments.lines("job_script_prologue")]
    return OwnLines(_shebang(arguments), [*kept, *extra], skipped, prologue, _python(arguments), queue, node)


def _rounded_up(size: int) -> str:
    """To a whole number of the largest unit that it fills. Slurm's K, M and G are powers of 1024."""
    power = max(1, min(3, (size.bit_length() - 1) // 10))
    return f"{math.ceil(size / 1024**power)}{' KMG'[power]}"


def _shebang(arguments: Arguments) -> str:
    shebang = arguments.word("shebang") or "#!/bin/bash"
    if not re.fullmatch(r"#!.*\bbash(\s.*)?", shebang):
        raise refusal(f"shebang={shebang!r}", "the batch script needs bash, as in '#!/bin/bash -l'")
    return shebang


def _python(arguments: Arguments) -> str | None:
    """It is shell text, as in `apptainer exec image.sif python`."""
    python = arguments.word("python")
    if python and os.path.basename(python.split()[0]) in ("srun", "mpirun", "mpiexec"):
        raise refusal(f"python={python!r}", "the batch script runs it under srun already, so give only what follows")
    return None if python == sys.executable else python

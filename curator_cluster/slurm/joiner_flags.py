"""The flags of sbatch for one more node like rank 0's, for the time that the job has left."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

from curator_cluster.slurm.scontrol import JobDescription

COPIED = {
    "Partition": "partition",
    "Account": "account",
    "QOS": "qos",
    "Reservation": "reservation",
    "ExcNodeList": "exclude",
    "WCKey": "wckey",
    "Network": "network",
}
ONE_OF = re.compile(r"\[([^]*&]+)\]")  # [rack1|rack2] keeps all nodes in one rack


def of(job: JobDescription, cpus: int, features: Collection[str], now: float) -> list[str]:
    """`cpus` and `features` are those of rank 0's node."""
    options = {flag: job[field] for field, flag in COPIED.items() if not job[field].startswith("*")}  # * is a default
    options["constraint"] = ONE_OF.sub(
        lambda choice: next((one for one in choice[1].split("|") if one in features), choice[0]), job["Features"]
    )
    options["comment"] = job.comment
    if job["MemPerTres"]:  # as in gres/gpu:1024
        options["mem-per-gpu"] = re.split("[:=]", job["MemPerTres"])[-1]
    else:
        options |= {"mem": job["MinMemoryNode"], "mem-per-cpu": job["MinMemoryCPU"]}
    # As in gpu:a100:2(IDX:0,3),nic(CNT:1).
    options["gres"] = re.sub(r"\([^)]*\)", "", re.sub(r"\(CNT:([^)]*)\)", r":\1", job["GRES"]))
    options |= {"mincpus": job["MinCPUsNode"]} if job.has_whole_nodes else {"cpus-per-task": str(cpus)}
    if job.has_time_limit and job.end_time:
        options["time"] = str(max(1, math.ceil((job.end_time - now) / 60)))
    flags = ["--nodes=1", "--ntasks=1", "--no-requeue", "--export=ALL", *["--exclusive"] * job.has_whole_nodes]
    return [*flags, *(f"--{name}={value}" for name, value in options.items() if value)]

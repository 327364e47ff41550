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


def of(job: JobDescription, cpus: int, features: Collection[str], cluster: str, now: float) -> list[str]:
    """`cpus`, `features` and `cluster` are those of rank 0's node."""
    options = {flag: job[field] for field, flag in COPIED.items() if not job[field].startswith("*")}  # * is a default
    options["constraint"] = ONE_OF.sub(
        lambda choice: next((one for one in choice[1].split("|") if one in features), choice[0]), job["Features"]
    )
    options["comment"] = job.comment
    if job["FedOrigin"]:  # in a federation, sbatch offers a job to every cluster
        options["clusters"] = cluster
    if job.memory_per_gpu:
        options["mem-per-gpu"] = job.memory_per_gpu
    else:
        options |= {"mem": _in_mib(job["MinMemoryNode"]), "mem-per-cpu": _in_mib(job["MinMemoryCPU"])}
    # As in gpu:a100:2(IDX:0,3),nic(CNT:1).
    options["gres"] = re.sub(r"\([^)]*\)", "", re.sub(r"\(CNT:([^)]*)\)", r":\1", job["GRES"]))
    options |= {"mincpus": job["MinCPUsNode"]} if job.has_whole_nodes else {"cpus-per-task": str(cpus)}
    if job.has_time_limit and job.end_time:
        options["time"] = str(max(1, math.ceil((job.end_time - now) / 60)))
    flags = ["--nodes=1", "--ntasks=1", "--no-requeue", "--export=ALL", *["--exclusive"] * job.has_whole_nodes]
    return [*flags, *(f"--{name}={value}" for name, value in options.items() if value)]


def _in_mib(size: str) -> str:
    """scontrol prints 2560 MiB as 2.50G, and sbatch takes only whole numbers."""
    if found := re.fullmatch(r"([\d.]+)([MGTP])", size):
        return str(round(float(found[1]) * 1024 ** "MGTP".index(found[2])))
    return size

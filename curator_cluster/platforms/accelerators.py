"""One table from any spelling of an accelerator to Vertex AI's enum and machines, and SkyPilot's name.

The names follow no rule, so nothing here is built from a prefix.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.errors import suggestion
from curator_cluster.jobfile.model import Amount


@dataclass(frozen=True)
class Machine:
    name: str
    cpus: int
    memory: float  # GiB


@dataclass(frozen=True)
class Accelerator:
    name: str  # SkyPilot's
    vertex: str
    machines: dict[int, list[Machine]]  # by the number of GPUs
    spellings: tuple[str, ...] = ()
    flex_start: bool = False


def _series(family: str, per_cpu: float, *sizes: int) -> list[Machine]:
    return [Machine(f"{family}-{cpus}", cpus, cpus * per_cpu) for cpus in sizes]


def _per_gpu(family: str, cpus: int, memory: int, *counts: int) -> dict[int, list[Machine]]:
    return {n: [Machine(f"{family}-{n}g", cpus * n, memory * n)] for n in counts}


N1 = [
    *_series("n1-standard", 3.75, 4, 8, 16, 32, 64, 96),
    *_series("n1-highmem", 6.5, 2, 4, 8, 16, 32, 64, 96),
    *_series("n1-highcpu", 0.9, 16, 32, 64, 96),
]
WITHOUT_GPUS = [
    *N1,
    *_series("n2-standard", 4, 4, 8, 16, 32, 48, 64, 80),
    *_series("n2-highmem", 8, 2, 4, 8, 16, 32, 48, 64, 80),
]


def _n1(most_cpus: dict[int, int]) -> dict[int, list[Machine]]:
    return {gpus: [machine for machine in N1 if machine.cpus <= most] for gpus, most in most_cpus.items()}


def _sized(family: str, per_cpu: float, sizes: dict[int, tuple[int, ...]]) -> dict[int, list[Machine]]:
    return {gpus: _series(family, per_cpu, *cpus) for gpus, cpus in sizes.items()}


_P100 = _n1({1: 16, 2: 32, 4: 32})
_P100[4] += _series("n1-highcpu", 0.9, 64)
# fmt: off
TABLE = (
    Accelerator("A100", "NVIDIA_TESLA_A100",
                {**_per_gpu("a2-highgpu", 12, 85, 1, 2, 4, 8), **_per_gpu("a2-megagpu", 6, 85, 16)},
                ("A100-40GB",), True),
    Accelerator("A100-80GB", "NVIDIA_A100_80GB", _per_gpu("a2-ultragpu", 12, 170, 1, 2, 4, 8), (), True),
    Accelerator("L4", "NVIDIA_L4",
                _sized("g2-standard", 4, {1: (4, 8, 12, 16, 32), 2: (24,), 4: (48,), 8: (96,)}), (), True),
    Accelerator("H100", "NVIDIA_H100_80GB", _per_gpu("a3-highgpu", 26, 234, 1, 2, 4, 8), (), True),
    Accelerator("H100-MEGA", "NVIDIA_H100_MEGA_80GB", _per_gpu("a3-megagpu", 26, 234, 8), (), True),
    Accelerator("H200", "NVIDIA_H200_141GB", _per_gpu("a3-ultragpu", 28, 369, 8), (), True),
    Accelerator("B200", "NVIDIA_B200", _per_gpu("a4-highgpu", 28, 496, 8), (), True),
    Accelerator("GB200", "NVIDIA_GB200", _per_gpu("a4x-highgpu", 35, 221, 4)),
    Accelerator("RTXPRO6000", "NVIDIA_RTX_PRO_6000",
                _sized("g4-standard", 3.75, {1: (48,), 2: (96,), 4: (192,), 8: (384,)})),
    Accelerator("V100", "NVIDIA_TESLA_V100", _n1({1: 8, 2: 16, 4: 32, 8: 96}), ("V100-16GB",)),
    Accelerator("T4", "NVIDIA_TESLA_T4", _n1({1: 16, 2: 32, 4: 96})),
    Accelerator("P4", "NVIDIA_TESLA_P4", _n1({1: 16, 2: 32, 4: 96})),
    Accelerator("P100", "NVIDIA_TESLA_P100", _P100),
)
# fmt: on


def _bare(name: str) -> str:
    return re.sub(r"(?<=\d)GI?B?$", "GB", re.sub(r"NVIDIA|TESLA|[^A-Z0-9]", "", name.upper()))


MACHINES = {m.name: m for ms in (WITHOUT_GPUS, *(ms for e in TABLE for ms in e.machines.values())) for m in ms}
_BY_SPELLING = {_bare(s): entry for entry in TABLE for s in (entry.name, entry.vertex, *entry.spellings)}


def find(name: str) -> Accelerator | None:
    return _BY_SPELLING.get(_bare(name))


def built_into(machine: str) -> tuple[Accelerator | None, int]:
    """The GPUs that a machine type comes with. N1 machines have only those that are asked for."""
    if machine.startswith("n1-"):
        return None, 0
    for entry in TABLE:
        for count, machines in entry.machines.items():
            if machine in (one.name for one in machines):
                return entry, count
    return None, 0


def named(name: str, count: int) -> Accelerator:
    """Raises ValueError with the valid names, or the valid counts."""
    entry, names = find(name), [entry.name for entry in TABLE]
    if not entry:
        near = suggestion(name, names)
        raise ValueError(f"{near} Known: {', '.join(names)}" if near.endswith("?") else near.rstrip("."))
    if count not in entry.machines:
        raise ValueError(
            f"Google Cloud has {entry.name} in counts of {', '.join(map(str, entry.machines))}, not {count}"
        )
    return entry


def machine(entry: Accelerator | None, count: int, cpus: Amount | None, memory: Amount | None, name: str | None) -> str:
    """The smallest valid machine that has what was asked. Raises ValueError with the valid ones."""
    valid = entry.machines[count] if entry else WITHOUT_GPUS
    if name and (not entry or name in [machine.name for machine in valid]):
        return name  # without GPUs, Vertex AI has many more types than the table
    fitting = [
        machine
        for machine in valid
        if not name and (not cpus or cpus.allows(machine.cpus))
        if not memory or machine.memory >= memory.for_cpus(machine.cpus)
    ]
    if not fitting:
        listed = text.some((f"{m.name} ({m.cpus} CPUs, {m.memory:g} GiB)" for m in valid), 32)
        kind = f"{count} {entry.name}" if entry else "no GPU"
        raise ValueError(f"no machine with {kind} fits {name or 'cpus and memory'}. The valid ones are {listed}")
    # Where the file leaves it open: four CPUs a GPU and at least 3.75 GiB a CPU, if such a machine exists.
    roomy = [m for m in fitting if (cpus or m.cpus >= 4 * max(1, count)) and (memory or m.memory >= 3.75 * m.cpus)]
    return min(roomy or fitting, key=lambda machine: (machine.cpus, machine.memory)).name

"""The requests of the submitter to its agent on an SSH host, in the order of a job's life, and the replies.

Both ends are always of one release, because each connection brings the package.
"""

from __future__ import annotations

from dataclasses import dataclass, field

Links = dict[str, tuple[float, float]]  # by a peer's address: the delay in ms and the rate in Gbit/s, or 0


@dataclass
class OpenJob:
    """Comes first on each connection."""

    directory: str
    rank: int


@dataclass
class Check:
    needs: dict[str, str]  # the modules that must be there, each with the package that brings it
    targets: list[str]  # paths that must be writable, besides the job's directory


@dataclass
class Checked:
    gpus: int | None  # None if no driver tells


@dataclass
class Listen:
    """On the first of `ports` that is free, until `Prepare`. Whoever calls is told `token`."""

    ports: list[int]
    token: str
    named: str | None  # the address that the job file gives this host


@dataclass
class Listening:
    port: int
    addresses: list[str]
    is_named_own: bool


@dataclass
class Peer:
    port: int
    token: str
    addresses: list[str]


@dataclass
class Reach:
    peers: list[Peer]


@dataclass
class Reached:
    indexes: list[int | None]  # for each peer, that of the first of its addresses that answered


@dataclass
class CheckLinks:
    links: Links


@dataclass
class Receive:
    data: str  # the next part of the archive, in base64


@dataclass
class Prepare:
    """Unpack the archive, and shape the links."""

    targets: list[str]  # of the file mounts, which the archive names by their number
    links: Links


@dataclass
class Start:
    wrapper: list[str]  # goes before the entrypoint, to run `activate`
    variables: dict[str, str]


@dataclass
class Detach:
    """From here on the node outlives the connection."""


@dataclass
class Sync:
    sizes: dict[str, int]  # how much of each log the submitter has
    shifts: dict[str, int] = field(default_factory=dict)  # of those that have been cut; see log_file.py


@dataclass
class Piece:
    name: str
    offset: int | None  # None for a whole file
    data: str  # in base64
    is_cut: bool = False  # what the submitter has from `offset` on is out of date


@dataclass
class Synced:
    is_running: bool  # or it has more to send
    pieces: list[Piece]


@dataclass
class Stop:
    """Ask rank 0 to stop the job. Failing that, or when forced, the node gets SIGTERM."""

    is_forced: bool


@dataclass
class Stopped:
    is_orderly: bool


@dataclass
class Refusal:
    """In place of any other reply."""

    reason: str


Request = OpenJob | Check | Listen | Reach | CheckLinks | Receive | Prepare | Start | Detach | Sync | Stop

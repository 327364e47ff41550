"""Moving data while Python tasks run, against stock Dask over TCP in the same run. Linux only.

    python benchmarks/transfers.py [--rounds 9] [--only into_busy,shuffle_while_busy] [--launchers stock,ours]

Two workers of two threads each. A busy one runs a task that loops in pure Python.
"""

import argparse
import contextlib
import statistics

from launchers import Cluster

from curator_cluster import text

# The requests that probe_busy.py answers, each with a rate.
MEASURES = {
    "into_busy": "Into a busy worker, MiB/s",
    "out_of_busy": "Out of a busy worker, MiB/s",
    "both_busy": "Between busy workers, MiB/s",
    "both_idle": "Between idle workers, MiB/s",
    "shuffle_while_busy": "A shuffle of text on busy workers, MiB/s",
    "gather_from_busy": "A gather from busy workers, MiB/s",
    "relayed_gather_from_busy": "The same with direct=False",
    "gather_to_busy": "A gather to a busy client, MiB/s",
    "loop_alone": "A Python task alone, thousand turns/s",
    "share_alone": "The same, per mille of its time on a core",
    "loop_while_receiving": "The same while its worker receives",
}


def start(launcher):
    """All run on the same build of Python, as two builds differ by more than we do."""
    from support import environments

    return Cluster(launcher, 2, bin_dir=environments.build("site"), threads=2)


def main():
    def words(typed):
        return typed.split(",")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", type=words, default=list(MEASURES), help=",".join(MEASURES))
    parser.add_argument("--launchers", type=words, default=["stock", "ours"])
    args = parser.parse_args()
    rows = [["", *args.launchers]]
    with contextlib.ExitStack() as stack:
        clusters = [stack.enter_context(start(launcher)) for launcher in args.launchers]
        for request in args.only:
            rounds = [[cluster.ask(f"probe_busy.{request}") for cluster in clusters] for _ in range(args.rounds)]
            rates = [sorted(own) for own in zip(*rounds, strict=True)]
            middles = list(map(statistics.median, rates))
            cells = (
                f"{middle:.1f} ({middle / middles[0]:.2f}x; {own[0]:.0f} to {own[-1]:.0f})"
                for middle, own in zip(middles, rates, strict=True)
            )
            rows.append([MEASURES[request], *cells])
    print(text.table(rows))


if __name__ == "__main__":
    main()

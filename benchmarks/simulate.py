"""The real rules under many seeded schedules of faults: see tests/simulation/simulator.py.

    python benchmarks/simulate.py [--schedules 1000000] [--first 0] [--sizing]

Prints each schedule that breaks a rule, with its seed, and exits 1 if any does.
"""

import argparse
import functools
import multiprocessing
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from simulation import simulator, simulator_sizing


def play(run, seed):
    try:
        return run(seed)
    except AssertionError as error:
        print(error, flush=True)
        return "broken", None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedules", type=int, default=1_000_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--sizing", action="store_true", help="jobs that grow and shrink: tests/simulation/simulator_sizing.py"
    )
    args = parser.parse_args()
    endings, changes, largest = Counter(), Counter(), 0
    one = functools.partial(play, (simulator_sizing if args.sizing else simulator).run)
    with multiprocessing.Pool() as pool:
        for ending, found in pool.imap_unordered(one, range(args.first, args.first + args.schedules), 1000):
            endings[ending] += 1
            if args.sizing:
                changes.update(found)
            else:
                largest = max(largest, found or 0)
    shape = f"with {dict(changes)}" if args.sizing else f"on up to {largest} nodes"
    print(f"{args.schedules} schedules {shape}: {dict(endings)}")
    sys.exit(endings["broken"] > 0)


if __name__ == "__main__":
    main()

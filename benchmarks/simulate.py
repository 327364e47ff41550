"""The real rules under many seeded schedules of faults: see tests/simulator.py.

    python benchmarks/simulate.py [--schedules 1000000] [--first 0]

Prints each schedule that breaks a rule, with its seed, and exits 1 if any does.
"""

import argparse
import multiprocessing
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import simulator


def play(seed):
    try:
        return simulator.run(seed)
    except AssertionError as error:
        print(error, flush=True)
        return "broken", 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedules", type=int, default=1_000_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    endings, largest = Counter(), 0
    with multiprocessing.Pool() as pool:
        for ending, size in pool.imap_unordered(play, range(args.first, args.first + args.schedules), 1000):
            endings[ending] += 1
            largest = max(largest, size)
    print(f"{args.schedules} schedules on up to {largest} nodes: {dict(endings)}")
    sys.exit(endings["broken"] > 0)


if __name__ == "__main__":
    main()

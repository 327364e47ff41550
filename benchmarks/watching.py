"""What many jobs and much output cost on the login node, against the last release. Needs root.

python benchmarks/watching.py
"""

import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from startup import medians, show

from support import environments
from support.harness import LoginSandbox, Testbed

JOBS, ROUNDS = 3000, 3
# Runs a command with its output thrown away, and prints the peak of its resident memory in MiB.
PEAK = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
assert status == 0
print(usage.ru_maxrss / 1024)
"""


def many_jobs(box, bins):
    """Copies of a job that the last release submitted. None left a marker, so each needs Slurm's word."""
    file = box.job_file(run="true", slurm={"options": ["--hold"]})
    box.start(bins["last release"] / "curator-cluster", "submit", file).exits(0)
    record = json.loads((box.job / "job.json").read_text())
    for index in range(1, JOBS):
        old = {**record, "id": str(5000 + index), "submitted": record["submitted"] - JOBS + index}
        box.write(f"curator-jobs/old-{index}/job.json", json.dumps(old))
    commands = {"last release": ["list"], "now": ["list"], "now, --all": ["list", "--all"]}

    def measure(name):
        began = time.monotonic()
        listed = box.start(bins[name.partition(",")[0]] / "curator-cluster", *commands[name]).exits(0)
        return {"time": time.monotonic() - began, "jobs shown": len(listed.stdout.splitlines()) - 1}

    results = medians(ROUNDS, commands, measure)
    show(f"list, with {JOBS} jobs", results, {"time": "{:.2f} s", "jobs shown": "{:.0f}"}, "last release")


def much_output(box, bins):
    for kind, end in {"lines": "\\n", "progress bars": "\\r"}.items():
        writer = box.write("writer.py", f"import os\nfor i in range(400): os.write(1, b'%07d{end}' % i * 2**17)")
        file = box.job_file(run=f"python {writer}", cluster={"workers": 1}, slurm={})

        def measure(name, file=file):
            def peak(*words):
                return float(box.start("python", "-c", PEAK, bins[name] / "curator-cluster", *words).exits(0).stdout)

            peaks = {"submit --wait": peak("submit", file, "--wait"), "logs -n 5": peak("logs", "-n", 5)}
            for output in box.dir.glob("curator-jobs/*/output.log"):
                output.unlink()
            return peaks

        formats = dict.fromkeys(("submit --wait", "logs -n 5"), "{:.0f} MiB")
        show(f"peak memory with 400 MiB of {kind}", medians(ROUNDS, bins, measure), formats, "last release")


def main():
    bins = {"last release": environments.released(), "now": environments.build("site")}
    bed = Testbed(f"watch{os.getpid()}")
    bed("up", 1)
    try:
        for part in (much_output, many_jobs):
            box = LoginSandbox(bed, bins["now"])
            try:
                part(box, bins)
            finally:
                box.close(show_output=False)
    finally:
        bed("down")


if __name__ == "__main__":
    main()

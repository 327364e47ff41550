"""What the record adds to a start, against the last release, which kept none.

    python benchmarks/record.py [--rounds 9]

docs/benchmarks.md has the method.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import distributed
from startup import medians, show

SCRIPT = "import time; from distributed import Client; Client().submit(abs, 1).result(); print('at', time.time())"
PROJECTS = {"20 modules": (20, 0), "20 modules, 100,000 shards": (20, 100_000), "1,000 modules, 4 MiB": (999, 0)}
MODULE_SIZE = 4100  # bytes


def make_project(folder, modules, shards):
    """Real Python, in a repository with an uncommitted edit. Git does not ignore the shards."""
    source = b"".join(path.read_bytes() for path in sorted(Path(distributed.__file__).parent.rglob("*.py"))) * 3
    for index in range(modules):
        (path := folder / f"package_{index // 20}/module_{index}.py").parent.mkdir(exist_ok=True)
        path.write_bytes(source[index * MODULE_SIZE : (index + 1) * MODULE_SIZE])
    (folder / "main.py").write_text("")
    for words in ("init --quiet", "add .", "-c user.name=x -c user.email=x@example.com commit --quiet --message=x"):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)
    (folder / "main.py").write_text(SCRIPT)
    for index in range(shards):
        (path := folder / f"raw/{index // 1000}/{index}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def first_result(folder, bin_dir, words):
    environ = {**os.environ, "PATH": f"{bin_dir}:{os.defpath}"}
    began = time.time()
    done = subprocess.run(["curator-cluster", *words], cwd=folder, env=environ, capture_output=True, text=True)
    return float(re.search(r"^at (\S+)", done.stdout, re.MULTILINE)[1]) - began


def main():
    from support import environments  # `startup` has put the tests on the path

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    bins = {"last release": environments.released(), "now": environments.build("site")}
    for title, sizes in PROJECTS.items():
        with tempfile.TemporaryDirectory() as name:
            make_project(folder := Path(name), *sizes)
            (folder / "job.json").write_text(json.dumps({"run": "python main.py", "cluster": {"workers": 2}}))

            def measure(release, folder=folder):
                ways = {"run": "run --workers 2 -- python main.py", "submit": "submit job.json --wait"}
                return {way: first_result(folder, bins[release], words.split()) for way, words in ways.items()}

            show(
                title,
                medians(args.rounds, list(bins), measure),
                dict.fromkeys(("run", "submit"), "{:.2f} s"),
                "last release",
            )


if __name__ == "__main__":
    main()

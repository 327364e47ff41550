"""A workdir with ignored files."""

import subprocess

from support.harness import require_programs

DATA = ["data/a.jsonl", "data/b.jsonl"]
FILES = ["main.py", ".env", *DATA, "src/data/keep.py", "src/x.log", "src/.hidden", "x.log"]


def make(root, lists, repositories=(), tracked=()):
    for name, content in {**{f"w/{name}": "x" for name in FILES}, **lists}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode())
    for folder in repositories:
        require_programs("git")
        subprocess.run(["git", "init", "--quiet", "--template=", root / folder], check=True)
    for name in tracked:
        subprocess.run(["git", "add", "--force", name], cwd=root / "w", check=True)

"""Ignored files do not reach SSH hosts."""

import json

from support import environments
from support.ignoring import make


def test_no_user_of_an_ssh_host_finds_the_file_that_git_ignores(slurm, testbed):
    make(slurm.dir, {"w/.gitignore": ".env"})
    folder = f"/scratch/{slurm.dir.name}"
    section = {"hosts": ["n1"], "python": str(environments.build("dependencies") / "python"), "directory": folder}
    file = slurm.write("job.yaml", json.dumps({"workdir": "w", "run": "ls main.py", "ssh": section}))
    slurm.cli("submit", file, "--dry-run").exits(0).says("as '.', less .env\n")
    slurm.cli("submit", file, "--wait").exits(0).says(f"git or .skyignore names in {slurm.dir}/w: .env\n")
    assert testbed("on", "n1", "find", folder, "-name", ".env") == ""
    assert testbed.as_second_user("n1", "find", folder, "-type", "f", check=False) == ""

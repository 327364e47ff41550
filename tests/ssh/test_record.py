"""The record of a job on SSH hosts comes back, and its code goes out again."""

from support import environments
from support.pipeline import shards
from support.record import code_of, entries, make


def test_the_hosts_packages_are_recorded_and_again_ships_the_old_code(slurm):
    make(slurm.dir, {"w/main.py": "print('old')", "w/.gitignore": "hush.py", "w/hush.py": "hush"})
    python = environments.build("dependencies") / "python"
    section = {"hosts": ["n1", "n2"], "python": str(python), "directory": f"/scratch/{slurm.dir.name}"}
    file = slurm.job_file(workdir="w", run="python main.py; ! grep -r 'hus[h]\"' .", snapshot=True, ssh=section)
    assert "differs" not in slurm.cli("submit", file, "--wait").exits(0).output
    job = slurm.job
    (entry,) = entries(job)
    assert entry["python"] == str(python.parents[1]) and code_of(job, entry)["main.py"] == "print('old')"
    assert not any(package.startswith("curator-cluster") for package in entry["packages"])
    slurm.write("w/main.py", "print('newer')")
    said = slurm.cli("submit", "--again", job, "--set", "run=python main.py", "--wait").exits(0).stdout
    assert "old" in said and "newer" not in said


def test_shards_leads_from_what_a_host_has_written_to_the_submitters_record(slurm):
    slurm.script(shards("").replace('"in", "out"', f'"in", "{slurm.dir}/out"'), "w/p.py")
    python = str(environments.build("dependencies") / "python")
    section = {"hosts": ["n1"], "python": python, "directory": f"/scratch/{slurm.dir.name}"}
    slurm.cli("submit", slurm.job_file(workdir="w", run="python p.py", cluster={}, ssh=section), "--wait").exits(0)
    assert [job["record"] for job in slurm.cli("shards", "out", "--json").json()["jobs"]] == [f"{slurm.job}/record"]

"""The record of a job of which only the output comes back."""

from pathlib import Path

import pytest

from support.clouds import job_file
from support.harness import until_exists
from support.record import code_of, entries, make


@pytest.mark.parametrize("platform", ["vertex", "skypilot"])
@pytest.mark.parametrize("snapshot", [False, True])
def test_a_job_that_has_waited_records_the_code_that_ran_and_the_nodes_packages(cloud, platform, snapshot):
    make(cloud.dir, {"w/main.py": "print('ran 1')", "first.yaml": f"run: '{until_exists('release')}'"})
    first = cloud.cli("submit", "first.yaml").exits(0).stdout.strip()
    stages = [{"name": name, "run": "python3 main.py"} for name in "ab"]
    file = job_file(cloud, workdir="w", snapshot=snapshot, stages=stages)
    job = Path(cloud.cli("submit", file, "--on", platform, "--after", first).exits(0).stdout.strip())
    cloud.write("w/main.py", "print('ran 22')"), cloud.release(), cloud.cli("wait", job).exits(0)
    ran = "ran 1" if snapshot else "ran 22"
    assert (job / "output.log").read_text().count(f"{ran}\n") == 2
    assert [code_of(job, entry)["main.py"] for entry in entries(job)] == [f"print('{ran}')"] * 2
    assert any(package.startswith("dask==") for package in entries(job)[1]["packages"])
    assert ("differs from what was submitted in main.py" in cloud.status(job)["reason"]) == (not snapshot)

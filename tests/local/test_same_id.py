"""A job goes by its own attempts, and a chain by our verdict, whatever else has the id or Slurm says."""

from support.same_id import STAGES


def test_a_local_job_with_the_directory_and_the_logs_of_an_old_one_runs_its_stages(box):
    file = box.job_file(stages=STAGES, cluster={"mode": "per-node", "job_dir": "out", "log_dir": "logs"})
    for _ in range(2):
        box.cli("submit", file, "--wait").exits(0)
    assert (box.dir / "ran").read_text().split() == ["one", "two"] * 2

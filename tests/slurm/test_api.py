"""The Python API, with a job on Slurm."""


def test_a_refusal_raises_what_the_command_line_says(slurm):
    content = {"run": "true", "slurm": {"partition": "nowhere"}, "cluster": {"job_dir": "j"}}
    said = slurm.cli("submit", slurm.job_file(**content)).exits(2).stderr.splitlines()[1:]
    raised = slurm.start("python", "-c", f"import curator_cluster as cc; cc.submit({content})").exits(1).stderr
    assert "invalid partition" in said[0]
    assert all(line.removeprefix("curator-cluster: ") in raised for line in said)

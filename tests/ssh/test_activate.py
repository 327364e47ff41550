"""A job file's `activate` and `python`: the workers and the command share the user's own environment."""

import pytest

from support.activate import activating, seen


@pytest.mark.parametrize("section", [{"slurm": {}}, {"ssh": {"hosts": ["n1", "n2"]}}], ids=["slurm", "ssh"])
def test_activate_on_nodes(slurm, section):
    if "ssh" in section:
        section = {"ssh": {**section["ssh"], "directory": str(slurm.dir / "hosts")}}
    file, expected = activating(slurm, num_nodes=2, **section)
    assert seen(slurm.cli("submit", file, "--wait")) == expected

"""The arguments of `cc.Cluster`."""

import pytest

import curator_cluster as cc
from curator_cluster.errors import BadInput


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"queue": "gpu", "walltime": "1h"}, r"slurm=\{'partition': ...\} in place of queue, and .* of walltime"),
        ({"num_node": 2}, "did you mean num_nodes"),
        ({"on": "vertex"}, "Vertex AI could not be reached"),
        ({"stages": [{"name": "a", "run": "true"}]}, "leave out `stages`"),
        ({"scheduler": "there"}, "scheduler='there' is not valid"),
        ({"scheduler": "here", "on": "local"}, "gets its workers from Slurm"),
        ({"scheduler": "here", "ssh": {"hosts": "a"}}, "gets its workers from Slurm"),
        ({"scheduler": "here", "num_nodes": 3, "cluster": {"max_nodes": 2}}, "less than the 3"),
        ({"scheduler": "here", "cluster": {"log_dir": "logs/$SLURM_JOB_ID"}}, "outside any Slurm job"),
        ({"spec": 3}, "not a int"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(tmp_path, monkeypatch, arguments, why):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=why):
        cc.Cluster(**arguments)
    assert not list(tmp_path.iterdir())

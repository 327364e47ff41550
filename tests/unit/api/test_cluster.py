"""The arguments of `cc.Cluster`."""

import math

import numpy
import pytest

import curator_cluster as cc
from curator_cluster.api import cluster_size
from curator_cluster.errors import BadInput
from curator_cluster.protocol.messages import ScaleRequest
from curator_cluster.protocol.reports import NodeInfo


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


NODE = NodeInfo(workers=4, threads=8, memory=10**10)


@pytest.mark.parametrize(
    ("amounts", "nodes"),
    [
        ({"workers": 0}, 0),
        ({"workers": 5}, 2),
        ({"jobs": 3}, 3),
        ({"cores": 17}, 3),
        ({"memory": "21 GB", "workers": 1}, 3),
        ({"workers": numpy.int64(8)}, 2),
    ],
)
def test_scale_rounds_up_to_whole_nodes(amounts, nodes):
    assert cluster_size.for_scale(NODE, amounts) == nodes


@pytest.mark.parametrize(
    ("fewest", "options", "request_"),
    [
        (0, {"minimum": 0, "maximum": 200}, ScaleRequest(None, 0, 50)),
        (1, {"minimum": 0, "maximum": 5}, ScaleRequest(None, 1, 2)),
        (0, {"minimum_jobs": 10, "maximum_jobs": 100}, ScaleRequest(None, 10, 100)),
        (0, {"minimum_cores": 9, "maximum_memory": "39GB", "maximum": math.inf}, ScaleRequest(None, 2, 3)),
        (0, {"maximum": 0}, ScaleRequest(0, 0, 0)),
        (
            0,
            {"maximum": 4, "interval": "500ms", "wait_count": 4, "target_duration": "1m"},
            ScaleRequest(None, 0, 1, 2, 60),
        ),
        (0, {"maximum": 4, "interval": "1s", "release_idle": "2m"}, ScaleRequest(None, 0, 1, 120)),
    ],
)
def test_adapt_takes_its_bounds_in_any_unit(fewest, options, request_):
    assert cluster_size.for_adapt(NODE, fewest, options) == request_


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"minimum": 9, "maximum": 8}, "allows 2 nodes, and its minimum needs 3"),
        ({"maximum_cores": 7}, "allows 0 nodes"),
        ({"minimum": -1}, "-1 is not a size"),
        ({"maximum_memory": "much"}, "memory='much'"),
        ({"interval": "often"}, "interval='often'"),
        ({"Adaptive": dict}, "no argument Adaptive"),
    ],
)
def test_adapt_refuses_by_name(options, why):
    with pytest.raises(BadInput, match=why):
        cluster_size.for_adapt(NODE, 0, options)

"""The broker's calls to Slurm."""

from curator_cluster.machine.placement import Placement
from curator_cluster.slurm.broker import Broker


def test_a_node_that_is_gone_already_costs_no_resize(tmp_path, monkeypatch):
    broker, calls = Broker(Placement("slurm", "1", "1.0.0"), tmp_path, tmp_path), []
    monkeypatch.setattr(broker, "job", lambda: {"NodeList": "n[1-2]", "BatchHost": "n1"})
    monkeypatch.setattr(broker, "_call", lambda *words: calls.append(words))
    broker.give_back(["n3"]), broker.give_back(["n2", "n3"])
    assert calls == [("keep", "n1")]

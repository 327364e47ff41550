"""When a client gathers straight from the workers."""

import types

import pytest

from curator_cluster.engines.dask.client import direct_gather


def test_a_client_that_it_does_not_fit_gets_a_warning_and_stays_as_it_was(monkeypatch):
    monkeypatch.setenv("SCHEDULER_ADDRESS", "tls://here:1")
    client = types.SimpleNamespace(scheduler=types.SimpleNamespace(address="tls://here:1"), _gather=print)
    with pytest.warns(UserWarning, match="does not fit .* pass through the scheduler"):
        direct_gather.dask_setup(client)
    assert client._gather is print

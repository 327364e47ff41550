"""Which exits of a worker count as its death."""

import inspect
import logging

import distributed.nanny
import pytest

from curator_cluster.engines.dask import log_setup


@pytest.mark.parametrize(
    ("message", "has_closed", "is_shown"),
    [
        ("Worker process died unexpectedly", True, False),
        ("Worker process died unexpectedly", False, True),
        ("Worker closed", True, True),
    ],
)
def test_a_worker_that_has_closed_is_not_said_to_have_died(monkeypatch, message, has_closed, is_shown):
    assert message in inspect.getsource(distributed.nanny)
    monkeypatch.setattr(distributed.nanny.logger, "filters", [])
    log_setup.drop_false_alarm(lambda: has_closed)
    assert bool(distributed.nanny.logger.filter(logging.makeLogRecord({"msg": message}))) == is_shown

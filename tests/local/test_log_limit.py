"""A log keeps its start and its end within its limit, and whoever follows it sees each line at most once."""

from support.log_limit import FLOOD, holds_both_ends


def test_a_flood_from_tasks_keeps_its_start_and_its_end(box):
    box.release()
    box.run(FLOOD, "--workers", 1, "--log-limit", "2MiB", env={"GO": "release"}).exits(0)
    holds_both_ends(box.job / "logs/worker_0-0.log")

"""What Slurm, pyxis and Apptainer say, and what it means. The lines are in the form that their sources print."""

import pytest

from curator_cluster.platforms.base import PlatformState
from curator_cluster.platforms.slurm import job_state
from curator_cluster.slurm import container_errors, pending, queue
from curator_cluster.slurm.broker import Refused
from curator_cluster.slurm.queue import SlurmJob


@pytest.mark.parametrize(
    ("said", "will_pass"),
    [
        ("Job update not available right now, the DB index is being set, try again in a bit for job 7", True),
        ("Socket timed out on send/recv operation", True),
        ("Unable to contact slurm controller (connect failure)", True),
        ("Resource temporarily unavailable", True),
        ("no answer (not in time)", True),
        ("Requested operation not supported on this system for job 7", False),
        ("Access/permission denied for job 7", False),
    ],
)
def test_a_busy_slurm_is_told_from_a_sites_rule(said, will_pass):
    assert Refused(said).will_pass == will_pass


@pytest.mark.parametrize(
    ("reasons", "never_passes"),
    [
        ("PartitionNodeLimit QOSMinGRES QOSMinCpuNotSatisfied QOSMaxWallDurationPerJobLimit AssocMaxMemPerNode", True),
        ("Resources Priority QOSGrpGRES QOSMaxJobsPerUserLimit PartitionDown JobHeldUser ReqNodeNotAvail", False),
    ],
)
def test_only_a_limit_on_the_request_itself_never_passes(reasons, never_passes):
    assert {bool(pending.NEVER_PASSES.fullmatch(reason)) for reason in reasons.split()} == {never_passes}


def test_a_job_that_is_expedited_after_a_requeue_is_queued():
    assert job_state.of(SlurmJob("7", "EXPEDITING")).state is PlatformState.QUEUED


@pytest.mark.parametrize(
    ("ids", "questions"),
    [
        ("1", ["--jobs=1"]),
        ("1 2 3_0", ["--user"]),
        ("1 2 8 9", ["--user", "--jobs=8", "--jobs=9"]),
    ],
)
def test_a_few_jobs_never_cost_the_sites_whole_table(monkeypatch, ids, questions):
    own, asked = [SlurmJob("1", ""), SlurmJob("2", ""), SlurmJob("4", "", "3_0"), SlurmJob("5", "")], []

    def squeue(which, cluster):
        asked.append("--user" if which.startswith("--user") else which)
        return own if asked[-1] == "--user" else [SlurmJob(which.removeprefix("--jobs="), "")]

    monkeypatch.setattr(queue, "_squeue", squeue)
    assert [job.label for job in queue.list_jobs(set(ids.split()))] == ids.split()
    assert asked == questions


def pyxis(*lines, prefix="slurmstepd: error: "):
    return "".join(f"{prefix}pyxis: {line}\n" for line in ["child 9 failed with error code: 1", *lines])


LOG = "printing enroot log file:"
MOUNT = "enroot-mount: failed to mount: /a at /b/a: No such file or directory"


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (
            pyxis("failed to import docker image", LOG, "    [INFO] No error yet", "    [ERROR] URL u returned 404"),
            "URL u returned 404",
        ),
        (pyxis("container start failed with error code: 1", LOG, f"    {MOUNT}", "couldn't start container"), MOUNT),
        (pyxis(LOG, f"    {MOUNT}", prefix="[2026-01-01T00:00:00.000] error: "), MOUNT),
        (
            pyxis(LOG, "    nvidia-container-cli: driver error", "    [ERROR] 98-nvidia.sh exited with return code 1"),
            "nvidia-container-cli: driver error",
        ),
        (pyxis("failed to create container filesystem", LOG), "failed to create container filesystem"),
        (pyxis(LOG, "    [ERROR] a\x1b[2Jb"), "a\\x1b[2Jb"),
        ("INFO:    Using cached image\nFATAL:   could not open image /a.sif\n", "could not open image /a.sif"),
        ("srun: unrecognized option '--container-image=a'\n", "this Slurm has no pyxis, so use Apptainer or no image"),
        ("pyxis: importing docker image: a\nTraceback: some error\nFATAL: the user's own\n", ""),
    ],
)
def test_the_reason_of_a_container_is_the_runtimes_first_cause(output, reason):
    assert container_errors.reason_in(output) == reason

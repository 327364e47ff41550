"""Sites that preempt, limit, refuse and federate, on real Slurm."""

import re

import pytest

from support.faults import GRACEFUL
from support.harness import HOLDING, until
from support.pipeline import logged, step
from support.scale import WORKS_EVERYWHERE, by_script, by_submit, ends_well, has_workers, held, output, queue, scale


def in_front_of(slurm, name, lines):
    """Puts a shell script before one of Slurm's commands, for an answer that the testbed cannot be made to give."""
    slurm.write(f"bin/{name}", f"#!/bin/bash\n{lines}\n").chmod(0o755)
    slurm.use(slurm.dir / "bin")


def as_admin(slurm, *commands):
    for command in commands:
        slurm.testbed("run", "sacctmgr", "--immediate", *command.split())


@pytest.mark.parametrize(
    ("way", "partition", "is_requeued"),
    [("submit", "requeued", True), ("script", "requeued", True), ("submit", "cancelled", False)],
)
def test_a_job_that_ends_within_its_grace_time_is_requeued_if_the_site_would(slurm, way, partition, is_requeued):
    slurm.testbed.become(partitions=1)
    script = "    if 'SLURM_RESTART_COUNT' in os.environ:\n        sys.exit()" + GRACEFUL
    if way == "submit":
        by_submit(slurm, script, 1, {"partition": partition})
    else:
        by_script(slurm, script, "-N1", f"--partition={partition}")
    until(lambda: "holding" in slurm.cli("logs", slurm.main).exits(0).stdout)
    slurm.start("srun", "--partition=urgent", "--nodelist=n1", "--exclusive", "true").exits(0)
    slurm.cli("wait", slurm.main).exits(0 if is_requeued else 143)
    assert "saved 15 42" in output(slurm)
    assert len(slurm.status(slurm.main)["attempts"]) == 1 + is_requeued


@pytest.mark.parametrize("way", ["submit", "script"])
@pytest.mark.parametrize(
    ("flag", "name", "number"), [("--batch", "TERM", 15), ("--full", "TERM", 15), ("-b", "INT", 2)]
)
def test_a_signal_for_the_batch_script_gives_the_command_its_grace(slurm, way, flag, name, number):
    by_submit(slurm, GRACEFUL, 2) if way == "submit" else by_script(slurm, GRACEFUL)
    until(lambda: "holding" in slurm.cli("logs", slurm.main).exits(0).stdout)
    slurm.start("scancel", flag, f"--signal={name}", slurm.main).exits(0)
    slurm.cli("wait", slurm.main).exits(128 + number)
    assert f"saved {number} 42" in output(slurm)
    slurm.ended("interrupted", 128 + number)


@pytest.mark.parametrize(("entrypoint", "code"), [(None, 0), ('curator-cluster run "$@"; false', 1)])
def test_a_worker_that_the_kernel_has_killed_does_not_fail_a_job_that_succeeded(slurm, entrypoint, code):
    in_front_of(slurm, "srun", '/usr/bin/srun "$@"; exit 1')  # as srun does after a cgroup's kill
    own = {"CONTAINER_ENTRYPOINT": slurm.write("own.sh", entrypoint)} if entrypoint else {}
    by_script(slurm, "print(os.environ['SLURM_JOB_NAME'])", "-N1", "--job-name=mine", **own)
    assert slurm.testbed.ended_job(slurm.main)[1] == code
    assert "mine" in slurm.batch_output.splitlines()


def test_a_job_grows_whatever_its_memory_its_name_and_its_folder(slurm):
    slurm.environ["BASE_JOB_DIR"] = slurm.dir / "a%j"
    content = {"name": "run Partition=gpu v2", "run": f"python {slurm.script(HOLDING)}", "cluster": {"workers": 1}}
    file = slurm.job_file(**content, slurm={"memory": 2.5, "cpus": 1, "options": ["--exclusive=user"]})
    slurm.main = slurm.cli("submit", file, "--json").json()["job_id"]
    scale(slurm, 2).exits(0)
    has_workers(slurm, 2)
    assert queue(slurm, "-o", "%m", "--noconvert") == ["2560M"] * 2
    slurm.release()
    slurm.cli("wait", slurm.main).exits(0)
    assert "holding" in output(slurm)
    assert "joins job" in slurm.cli("logs", slurm.main, "--role", "joiner").exits(0).stdout


def test_a_backslash_in_the_jobs_folder_is_refused_as_slurm_would_drop_it(slurm):
    environ = {"BASE_JOB_DIR": slurm.dir / "a\\b"}
    for command in ("doctor", "submit"):
        slurm.cli(command, slurm.job_file(run="true", slurm={"cpus": 1}), env=environ).exits(2).says(
            "drops a backslash"
        )
    by_script(slurm, HOLDING, "-N1", **environ)
    slurm.batch_says("holding")
    scale(slurm, 2).exits(125).says("drops the backslash")


def test_the_last_element_of_an_array_shrinks_alone(slurm):
    slurm.copy("scripts")
    script = slurm.script("    if os.environ['SLURM_ARRAY_TASK_ID'] == '0':\n        sys.exit()" + HOLDING)
    array = slurm.queue("--array=0-1", "scripts/start-slurm.sh", "python", script)
    until(lambda: queue(slurm, "-t", "RUNNING") == queue(slurm) == [f"{array}_1"], "the end of the first element")
    slurm.cli("scale", f"{array}_1", "--nodes", 1).exits(0)
    until(lambda: len(held(slurm)) == 1, "the release of a node")
    slurm.release()
    slurm.cli("wait", array).exits(0)


def test_a_job_shrinks_all_the_way_though_slurm_is_busy_after_each_change(slurm):
    lines = f"""
        if [[ $* == update*NodeList=* ]] && echo >>{slurm.dir}/calls && (($(wc -l <{slurm.dir}/calls) % 3)); then
          echo "Job update not available right now, the DB index is being set, try again in a bit for job 1" >&2
          exit 1
        fi
        exec /usr/bin/scontrol "$@"
    """
    in_front_of(slurm, "scontrol", lines)
    slurm.testbed.become(accounting=1)
    by_submit(slurm, HOLDING, 3, release_idle=1)
    until(lambda: held(slurm) == ["n1"] and "holding" in output(slurm), "the release of both")
    ends_well(slurm)
    assert "Slurm" not in output(slurm)


def test_where_slurm_resizes_a_job_only_once_no_node_is_emptied_in_vain(slurm):
    """So does 22.05 with no database. A newer release takes the second node too."""
    by_submit(slurm, WORKS_EVERYWHERE, 3)
    scale(slurm, 2).exits(0)
    until(lambda: len(held(slurm)) == 2, "the release of a node")
    scale(slurm, 1).exits(0)
    until(lambda: len(held(slurm)) == 1 or "cannot shrink the job now" in output(slurm), "Slurm's last word")
    billed = held(slurm)
    ends_well(slurm)
    assert f"hosts {billed}" in output(slurm)


def test_where_a_sites_own_rule_forbids_shrinking_every_node_stays_at_work(slurm):
    refuse = 'if [[ $* == update*NodeList=* ]]; then echo "Access/permission denied" >&2; exit 1; fi'
    in_front_of(slurm, "scontrol", f'{refuse}; exec /usr/bin/scontrol "$@"')
    by_submit(slurm, WORKS_EVERYWHERE, 2)
    scale(slurm, 1).exits(0).says("forbids")
    ends_well(slurm)
    assert "hosts ['n1', 'n2']" in output(slurm)


def test_an_idle_node_is_not_released_in_the_middle_of_client_run(slurm):
    script = """
        client = Client()
        client.submit(abs, 1).result()
        print("answers", len(client.run(time.sleep, 12)), flush=True)
        hold()
    """
    by_submit(slurm, script, 2, release_idle=8)
    until(lambda: held(slurm) == ["n1"] and "answers" in output(slurm), "the release of n2")
    ends_well(slurm)
    assert re.search(r"(?s)answers 2.*it was idle", output(slurm))


def test_a_joiner_that_a_partition_can_never_start_is_a_refusal(slurm):
    slurm.testbed.become(partitions=1)
    by_submit(slurm, HOLDING, 2, {"partition": "large"})
    scale(slurm, 3).exits(125).says("would wait for ever, for the reason Partition")
    until(lambda: queue(slurm) == [slurm.main], "the end of the request")
    assert "for the reason Partition" in slurm.cli("status", slurm.main).exits(0).stdout
    ends_well(slurm)


def test_a_limit_of_running_jobs_is_a_refusal_only_if_no_other_job_can_make_room(slurm):
    slurm.testbed.become(accounting=1, conf="AccountingStorageEnforce=limits")
    as_admin(slurm, "modify user hpcuser set MaxJobs=2")
    other = slurm.queue("--wrap", "sleep 600")
    by_submit(slurm, HOLDING, 1)
    scale(slurm, 2).exits(0)
    until(lambda: "(AssocMaxJobsLimit)" in slurm.cli("status", slurm.main).exits(0).stdout, "the reason")
    scale(slurm, 1).exits(0)
    slurm.start("scancel", other).exits(0)
    until(lambda: queue(slurm) == [slurm.main])
    as_admin(slurm, "modify user hpcuser set MaxJobs=1")
    assert scale(slurm, 2).code in (0, 125)  # Slurm finds this reason only at its scheduler's next pass
    until(lambda: "for the reason AssocMaxJobsLimit" in slurm.status(slurm.main)["sizing"]["refusal"], "the refusal")
    ends_well(slurm)


def test_in_a_federation_joiners_and_later_stages_stay_on_the_jobs_cluster(slurm):
    slurm.testbed.become(accounting=1)
    own = slurm.environ["TESTBED_NAME"]
    as_admin(slurm, f"add federation both clusters={own},other")
    until(lambda: "Sibling:" in slurm.testbed("run", "scontrol", "show", "federation"), "the federation")
    stages = [
        step("one", f"python {slurm.script(HOLDING)}", num_nodes=3),
        step("two", "echo $SLURM_CLUSTER_NAME >>log"),
    ]
    slurm.main = slurm.cli(
        "submit", slurm.job_file(stages=stages, cluster={"workers": 1}, slurm={"time": 20}), "--json"
    ).json()["job_id"]
    scale(slurm, 4).exits(0)
    assert slurm.testbed("run", "squeue", "-h", "-O", "SiblingsViable").split() == [own] * 3
    slurm.release()
    slurm.cli("wait", slurm.main).exits(0)
    assert logged(slurm) == ["one", "two", own]


def test_stop_clears_what_a_suspended_job_and_its_joiner_leave(slurm):
    by_submit(slurm, HOLDING, 1)
    scale(slurm, 2).exits(0)
    has_workers(slurm, 2)
    stranger = slurm.queue("--hold", f"--job-name=curator-joiner-{slurm.main}-1", "--wrap=true")
    slurm.testbed("run", "scontrol", "suspend", ",".join(set(queue(slurm)) - {stranger}))
    slurm.cli("stop", slurm.main).exits(0)
    until(lambda: queue(slurm) == [stranger], "the end of the joiner")
    assert [path for name in ("key.pem", "scheduler.json", ".broker*") for path in slurm.job.rglob(name)] == []

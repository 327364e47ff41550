"""One code for a whole job, the record for a colleague, and a limited sweep, on real Slurm."""

import json
import shlex

import pytest

from support import environments
from support.harness import LONG_PATIENCE, until, until_exists
from support.pipeline import logged
from support.record import TOKEN, code_of, commit, entries, make
from support.scale import by_script, ends_well, has_workers, output, queue, scale

PIPELINE = """
    import curator_cluster as cc, value
    stage, work = sys.argv[1], pathlib.Path(os.environ["WORK"])
    def mark(source, target):
        import late
        target.write_text(f"{source.read_text()} {stage}:{value.T}{late.T}")
    def note(words):
        with open(work / "log", "a") as log:
            log.write(words + "\\n")
    client = Client()
    note(f"{stage}:began")
    hold(work / f"release-{stage}")
    seen = client.run(lambda: f"{os.uname()[1]}:{__import__('value').T}{__import__('late').T}")
    note(" ".join(sorted(seen.values())))
    cc.map_shards(mark, "in" if stage == "one" else work / "one", work / stage)
"""


def edit(slurm, value):
    make(slurm.dir, {"value.py": f"T = {value}", "late.py": f"T = {value}"})


@pytest.mark.waits
def test_a_snapshot_outlasts_edits_a_requeue_and_growth_and_a_colleague_runs_it_again(slurm, testbed):
    edit(slurm, 1), make(slurm.dir, {"in/a.txt": "a", "in/b.txt": "b"}), slurm.script(PIPELINE, "p.py")
    for name in ("work", "theirs"):
        (slurm.dir / name).mkdir(), (slurm.dir / name).chmod(0o777)
    stages = [{"name": name, "run": f"python p.py {name}"} for name in ("one", "two")]
    keys = {"envs": {"WORK": "work"}, "secrets": {"S": TOKEN}, "cluster": {"workers": 1}, "stages": stages}
    file = slurm.job_file(snapshot=True, slurm={"options": ["--hold"]}, **keys)
    slurm.main = slurm.cli("submit", file, "--json").json()["job_id"]

    def log():
        return logged(slurm, "work/log")

    edit(slurm, 22), slurm.write("p.py", "raise SystemExit('edited')"), slurm.write("work/release-one", "")
    testbed("run", "scontrol", "release", slurm.main)
    until(lambda: "two:began" in log(), lambda: output(slurm))
    edit(slurm, 333)
    testbed("run", "scontrol", "requeue", slurm.main)
    until(lambda: log().count("two:began") == 2, lambda: output(slurm), LONG_PATIENCE)
    scale(slurm, 2).exits(0), has_workers(slurm, 2), slurm.write("work/release-two", "")
    ends_well(slurm)
    assert [word.partition(":")[2] for word in log() if word[0] == "n"] == ["11"] * 3
    made = {path.name: path.read_text() for path in slurm.dir.glob("work/two/*.txt")}
    assert made == {"a.txt": "a one:11 two:11", "b.txt": "b one:11 two:11"}
    assert "differs" not in output(slurm) and [entry["stage"] for entry in entries(slurm.job)] == ["one", "two", "two"]

    def colleague(*words, check=True):
        environ = [f"PATH={environments.build('bare')}:/usr/bin:/bin", f"TEST_TAG={slurm.environ['TEST_TAG']}"]
        script = f"cd {slurm.dir}/theirs && {shlex.join(['env', *environ, *map(str, words)])}"
        return testbed.as_second_user("login", "sh", "-c", script, check=check)

    (job,) = json.loads(colleague("curator-cluster", "shards", slurm.dir / "work/two", "--json"))["jobs"]
    record = colleague("sh", "-c", f"cat {job['record']}/* | tr -cd '[:print:]'")
    assert "python p.py two" in record and "T = 1" in record and "distributed==" in record
    assert colleague("grep", "-rl", TOKEN, job["job_dir"], check=False) == ""
    make(slurm.dir, {"theirs/release-one": "", "theirs/release-two": ""})
    flags = ["--env", f"WORK={slurm.dir}/theirs", "--env", "S=their-own", "--set", "slurm.options=", "--wait"]
    colleague("curator-cluster", "submit", "--again", job["job_dir"], *flags)
    assert {path.name: path.read_text() for path in slurm.dir.glob("theirs/two/*.txt")} == made
    colleague("curator-cluster", "report", job["job_dir"], *slurm.dir.glob("theirs/curator-jobs/*"), "-o", "r.html")
    assert "envs.WORK" in (slurm.dir / "theirs/r.html").read_text()


LATE = """
    client = Client()
    print("holding", flush=True)
    hold()
    print("seen", sorted(client.run(lambda: __import__("late").T).values()))
"""


@pytest.mark.waits
def test_a_requeue_of_a_batch_script_names_the_edit_and_a_joiner_gets_the_stages_code(slurm, testbed):
    edit(slurm, 1), by_script(slurm, LATE, "--nodes=1", "--open-mode=append"), slurm.batch_says("holding")
    edit(slurm, 22), testbed("run", "scontrol", "requeue", slurm.main)
    until(lambda: slurm.batch_output.count("holding") == 2, lambda: slurm.batch_output, LONG_PATIENCE)
    edit(slurm, 333), scale(slurm, 2).exits(0), has_workers(slurm, 2), ends_well(slurm)
    said = "the code differs from what was submitted in late.py, value.py"
    assert "seen [22, 22]" in slurm.batch_output and f"warning: {said}" in slurm.batch_output
    assert said in slurm.marker()["reason"]
    assert [code_of(slurm.job, entry)["late.py"] for entry in entries(slurm.job)] == ["T = 1", "T = 22"]
    assert "seen [22]" in slurm.cli("submit", "--again", slurm.main, "--wait").exits(0).stdout


def test_a_job_that_is_mended_in_the_queue_says_so_to_its_end_and_its_ranks_agree(slurm, testbed):
    edit(slurm, 1)
    show = "python -c 'import late; print(late.T)' >> log"
    ranks = f"if [ $RANK = 0 ]; then {show}; else {until_exists('release')}; {show}; fi"
    stages = [{"name": "a", "run": ranks, "num_nodes": 2, "slurm": {"options": ["--hold"]}}, {"name": "b", "run": show}]
    job_id = slurm.cli("submit", slurm.job_file(slurm={"cpus": 1}, stages=stages), "--json").json()["job_id"]
    slurm.write("late.py", "T = 22"), testbed("run", "scontrol", "release", job_id)
    until(lambda: logged(slurm))
    slurm.write("late.py", "T = 1"), slurm.release(), slurm.cli("wait").exits(0)
    assert logged(slurm) == ["22", "22", "1"]
    assert "differs from what was submitted in late.py" in slurm.status()["reason"]
    lines = {line["key"]: line["value"] for line in slurm.cli("report", "--json").json()["next_time"]}
    assert (lines["stages.a.num_nodes"], lines["stages.b.num_nodes"], lines["stages.b.slurm.time"]) == (2, 1, "5m")


def test_slurm_keeps_a_sweep_to_its_limit_through_a_cancellation_and_a_failure(slurm, testbed):
    run = f"echo $N >> log; {until_exists('release-$N')}; echo -$N >> log; exit 3"
    file = slurm.job_file(run=run, slurm={"cpus": 1, "memory": "100MB"})
    at_once = [slurm.cli("submit", file, "--max-running", 2, "--env", f"N={n}", "--json") for n in range(1, 7)]
    ids = {one.json()["job_id"]: str(n) for n, one in enumerate(at_once, 1)}
    first, second, third, *rest = sorted(ids, key=int)
    until(lambda: len(logged(slurm)) == 2)
    assert not slurm.processes("submit.deferred") and len(queue(slurm)) == 6
    slurm.cli("stop", third).exits(0), slurm.write(f"release-{ids[second]}", "")
    until(lambda: len(logged(slurm)) == 4)
    assert sorted(queue(slurm, "--states=RUNNING"), key=int) == [first, rest[0]]
    make(slurm.dir, {f"release-{n}": "" for n in range(1, 7)}), slurm.cli("wait", *rest).exits(3)
    steps = [-1 if word[0] == "-" else 1 for word in logged(slurm)]
    assert len(steps) == 10 and max(sum(steps[:end]) for end in range(11)) == 2


def test_a_snapshot_holds_in_a_container_also_for_a_project_that_is_mounted_elsewhere(slurm, testbed, image):
    (
        make(slurm.dir, {"library/pyproject.toml": "", "library/late.py": "T = 1", "w/release": ""}),
        slurm.script(LATE, "w/p.py"),
    )
    section = {
        "image": str(image),
        "container": "apptainer",
        "mounts": f"{slurm.dir}/library:/mnt",
        "options": ["--hold"],
    }
    keys = {"envs": {"PYTHONPATH": "/mnt"}, "cluster": {"workers": 1}, "workdir": "w", "run": "python p.py"}
    slurm.main = slurm.cli(
        "submit", slurm.job_file(snapshot=True, num_nodes=2, slurm=section, **keys), "--json"
    ).json()["job_id"]
    make(slurm.dir, {"library/late.py": "T = 22", "w/p.py": ""}), testbed("run", "scontrol", "release", slurm.main)
    slurm.cli("wait").exits(0)
    assert "seen [1, 1]" in output(slurm) and "warning" not in output(slurm)


def test_a_container_with_no_git_and_only_part_of_the_repository_records_the_submitted_commit(slurm, image):
    head = commit(make(slurm.dir / "repository", {"w/p.py": "", "w/conf.yaml": "", "other/q.py": ""}))
    file = slurm.job_file(workdir="repository/w", run="! command -v git", slurm={"image": str(image)})
    assert "differs" not in slurm.cli("submit", file, "--wait").exits(0).output
    (entry,) = entries(slurm.job)
    assert entry["commit"] == head and {"p.py", "conf.yaml"} <= code_of(slurm.job, entry).keys()

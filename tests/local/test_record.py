"""A job's record, its one version of the code, and running it again, with real processes on this machine."""

import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from support import environments
from support.harness import until, until_exists
from support.pipeline import logged, states, step
from support.record import TOKEN, code_of, commit, entries, for_colleagues, make

SHOW = "python -c 'import value; print(value.T)' >> log"
PRELOAD = "def dask_setup(worker): worker.preloaded = {}"
# Prints what the script and the workers import, before and after an edit and the death of a worker.
EDITED_MEANWHILE = """
    client = Client()
    def read(name):
        return __import__(name).T
    client.run(read, "early")
    print("holding", flush=True)
    hold()
    client.restart_workers([next(iter(client.nthreads()))])
    seen = {value for name in ("early", "late") for value in (read(name), *client.run(read, name).values())}
    seen |= set(client.run(lambda dask_worker: dask_worker.preloaded).values())
    print("seen", sorted(seen))
"""


def submit(box, *words, code=0, **options):
    """Returns the job's directory, and the finished command."""
    before = set(box.dir.glob("curator-jobs/[!.]*"))
    done = box.cli("submit", *words, "--wait", **options).exits(code)
    (job,) = set(box.dir.glob("curator-jobs/[!.]*")) - before
    return job, done


def test_the_record_has_each_stages_command_commit_code_and_packages_and_no_secret(box):
    project = make(box.dir / "p", {"value.py": "T = 1\n", "login.py": f"token = '{TOKEN}'\n", "raw/a.jsonl": "row"})
    head = commit(project)
    make(project, {"login.py": f"token = '{TOKEN}'\nsecond = 'declared value'\n"})
    stages = [step("one", "echo 'T = 22' > value.py"), step("two", "true --password hunter22")]
    file = box.job_file(workdir="p", envs={"N": 1}, secrets={"S": "declared value"}, stages=stages)
    job, done = submit(box, file, "--env", "N=2", "--env", f"ANY={TOKEN}", "--set", "cluster.progress=off")

    resolved = yaml.safe_load((job / "record/job.yaml").read_text())
    assert resolved["envs"] == {"N": "2", "ANY": "<masked:ANY>"} and resolved["secrets"] == {"S": None}
    assert resolved["cluster"] == {"progress": False} and resolved["workdir"] == str(project)
    one, two = entries(job)
    assert (one["stage"], one["commit"], one["differs"], two["differs"]) == ("one", head, [], ["value.py"])
    assert two["command"] == "echo two >> log; true --password <masked:PASSWORD>"
    assert [code_of(job, entry)["value.py"] for entry in (one, two)] == ["T = 1\n", "T = 22\n"]
    assert "+T = 22" in (job / "record" / two["code"]["repositories"][0]["patch"]).read_text()
    assert any(package.startswith("distributed==20") for package in two["packages"])
    in_record = b"".join(path.read_bytes() for path in job.glob("record/*"))
    assert b"hunter22" not in for_colleagues(job) and b"row" not in in_record.replace(b"arrow", b"")
    assert TOKEN.encode() not in for_colleagues(job) and b"declared value" not in for_colleagues(job)
    said = "the code differs from what was submitted in value.py"
    assert f"warning: stage two: {said}." in done.stdout
    box.ended("succeeded", 0, said)


@pytest.mark.parametrize("blocked", ["record", ".code"])
def test_a_record_that_cannot_be_written_fails_no_job(box, blocked):
    box.write(f"job/{blocked}", "a file in the way")
    file = box.job_file(run=f"python {box.script('Client().submit(abs, 1).result()')}", cluster={"job_dir": "job"})
    done = box.cli("submit", file, "--set", "cluster.workers=1", "--wait").exits(0)
    assert "the record of what this job ran is incomplete" in done.output


@pytest.mark.parametrize("fork", ["on", "off"])
def test_within_a_stage_the_script_and_all_workers_keep_the_code_that_it_began_with(any_dask, fork):
    make(any_dask.dir, {"early.py": "T = 1", "late.py": "T = 1", "pre.py": PRELOAD.format(1)})
    job = any_dask.run(EDITED_MEANWHILE, "--workers", 2, "--preload", "pre.py", "--fork", fork).says("holding")
    make(any_dask.dir, {"early.py": "T = 22", "late.py": "T = 22", "pre.py": PRELOAD.format(22)}), any_dask.release()
    assert "seen [1]" in job.exits(0).stdout
    assert (
        "early.py, late.py, pre.py changed while the command ran, and every node kept the earlier version" in job.stderr
    )
    assert not list(any_dask.job.rglob("stage-1.json"))


def test_a_later_script_of_the_command_runs_the_live_folder_on_all_workers_and_the_record_has_both(box):
    box.write("value.py", "T = 1")
    box.script("import value; print('seen', value.T, Client().submit(lambda: __import__('value').T).result())", "a.py")
    command = "python a.py; echo 'T = 22' > value.py; python a.py"
    done = box.cli("run", "--workers", 1, "--command", command).exits(0)
    assert done.stdout.split("\n")[:2] == ["seen 1 1", "seen 22 22"]
    assert [code_of(box.job, entry)["value.py"] for entry in entries(box.job)] == ["T = 1", "T = 22\n"]
    box.ended("succeeded", 0, "differs from what was submitted in value.py")


def test_a_module_that_the_script_generates_anew_is_the_one_that_runs(box):
    box.write("made.py", "T = 'of the last run'")
    script = (
        "pathlib.Path('made.py').write_text('T = 5'); print(Client().submit(lambda: __import__('made').T).result())"
    )
    assert box.run(script, "--workers", 1).exits(0).stdout == "5\n"


SHARDS = """
    import curator_cluster as cc, value
    def clean(source, target):
        import helper
        with open("log", "a") as log:
            log.write(source.stem + "\\n")
        target.write_text(f"{source.read_text()} {value.T} {helper.T}")
    cc.map_shards(clean, "in", pathlib.Path(__file__).parent / "out")
"""


def test_a_snapshot_runs_the_submitted_code_and_map_shards_resumes_across_snapshots(box):
    tree = {"value.py": "T = 1", "lib/helper.py": "T = 1", "in/a.txt": "a", "run.sh": "PYTHONPATH=lib python p.py"}
    make(box.dir, tree), box.script(SHARDS, "p.py")
    spoil = "echo 'T = 22' | tee value.py lib/helper.py; echo false | tee p.py run.sh"
    stages = [{"name": "edit", "run": spoil}, {"name": "work", "run": "bash run.sh", "cluster": {"workers": 1}}]
    job, done = submit(box, box.job_file(snapshot=True, stages=stages))
    assert (box.dir / "out/a.txt").read_text() == "a 1 1" and "differs" not in done.output
    assert {code_of(job, entry)["value.py"] for entry in entries(job)} == {"T = 1"}

    make(box.dir, tree | {"in/b.txt": "b"}), box.script(SHARDS, "p.py")
    submit(box, "job.yaml")
    make(box.dir, tree), box.script(SHARDS, "p.py"), submit(box, "job.yaml", "--from", "work", "--set", "snapshot=")
    assert logged(box) == ["a", "b"]


def environment_beside_ours(box):
    """Makes `env`, which sees the sandbox's packages. Returns the folder for its own."""
    python = shutil.which("python", path=box.environ["PATH"])
    subprocess.run([python, "-m", "venv", "--without-pip", box.dir / "env"], check=True)
    (site,), (ours,) = (prefix.glob("lib/*/site-packages") for prefix in (box.dir / "env", Path(python).parents[1]))
    return make(site, {"a.pth": f"{ours}\n"})


def test_a_snapshot_has_the_editable_installs_of_the_python_that_activate_brings(box):
    make(environment_beside_ours(box), {"b.pth": f"{box.dir}/elsewhere/src\n"})
    make(box.dir, {"elsewhere/src/value/__init__.py": "T = 1", "w/x": ""})
    stages = [{"name": "edit", "run": "echo 'T = 22' > ../elsewhere/src/value/__init__.py"}, {"name": "b", "run": SHOW}]
    file = box.job_file(snapshot=True, workdir="w", activate='PATH="$(dirname $PWD)/env/bin:$PATH"', stages=stages)
    submit(box, file)
    assert logged(box, "w/log") == ["1"]


def test_what_a_snapshot_cannot_serve_is_refused_or_named(box):
    make(box.dir, {"step.sh": "echo 1", "conf.yaml": "1", "made.yaml": "1", "edit": "echo 2 | tee step.sh conf.yaml"})
    refused = box.cli("submit", box.job_file(snapshot=True, run="python -u -I x.py")).exits(2)
    assert "with `python -u -I`, Python would run your current code" in refused.stderr
    read = "python -c \"print(open('conf.yaml').read(), open('made.yaml').read())\" >> log"
    stages = [step("a", "sh edit; echo 2 > made.yaml"), step("b", f"S=step.sh; bash $S; {read}")]
    _, done = submit(box, box.job_file(snapshot=True, stages=stages))
    assert logged(box) == ["a", "b", "1", "2"]
    assert "conf.yaml has changed since the job was submitted, and Python reads the snapshot's" in done.stdout
    box.ended("succeeded", 0, "differs from what was submitted in step.sh")


def test_a_job_that_a_snapshots_command_submits_runs_the_live_folder_with_the_users_own_path(box):
    make(box.dir, {"lib/value.py": "T = 1", "inner.yaml": json.dumps({"run": f"{SHOW}; echo $PYTHONPATH >> log"})})
    run = "echo 'T = 22' > lib/value.py; curator-cluster submit inner.yaml --wait"
    box.cli("submit", box.job_file(snapshot=True, run=run), "--wait", env={"PYTHONPATH": "lib"}).exits(0)
    assert logged(box) == ["22", "lib"]


def test_to_stops_after_a_stage_and_again_goes_on_with_each_stages_own_code(box):
    box.write("value.py", "T = 1")
    stages = [step("a", f"{SHOW}; echo 'T = 22' > value.py"), step("b", f"{SHOW}; echo $N >> log"), step("c", SHOW)]
    box.write("c.yaml", "4")
    stages[2]["run"] += """; python -c 'print(open("c.yaml").read())' >> log"""
    job, _ = submit(box, box.job_file(envs={"N": "n"}, stages=stages), "--to", "b", "--env", "N=m")
    assert states(box) == {"a": "succeeded", "b": "succeeded", "c": "skipped"}
    assert "stage b has succeeded, and --to has left out c" in box.marker()["reason"]
    (box.dir / "job.yaml").unlink()

    def again(*flags):
        box.write("value.py", "T = 333  # today"), box.write("c.yaml", "5"), box.write("log", "")
        submit(box, "--again", job.name, *flags)
        return " ".join(logged(box))

    assert again() == "a 1 b 22 m"
    assert again("--from", "b", "--env", "N=o") == "b 22 o c 22 4"
    assert again("--from", "c", "--set", "snapshot=false") == "c 333 5"


def test_again_asks_for_what_was_masked_and_masks_it_too(box):
    box.write("value.py", "password = 'in the code'\nT = password")
    run = f"{SHOW}; echo $S $API_KEY >> log; echo --token on-the-line >> log"
    job, _ = submit(box, box.job_file(secrets={"S": "declared"}, envs={"API_KEY": "a-variable"}, run=run))
    said = box.cli("submit", "--again", job).exits(2).stderr
    assert "masked API_KEY, TOKEN, S: export each, or pass --env API_KEY=VALUE" in said

    box.write("log", "")
    given = ["--env", "S=1111", "--env", "TOKEN=/second"]
    second, _ = submit(box, "--again", job, *given, env={"API_KEY": "third"})
    assert " ".join(logged(box)) == "in the code 1111 third --token /second"
    resolved = yaml.safe_load((second / "record/job.yaml").read_text())
    assert resolved["envs"] == {"API_KEY": "<masked:API_KEY>"} and "--token <masked:TOKEN>" in resolved["run"]

    box.write("log", ""), box.write("value.py", "")
    ours, theirs = pty.openpty()
    words = ["curator-cluster", "submit", "--again", job, *given, "--env", "API_KEY=third", "--wait"]
    options = {"cwd": box.dir, "env": box.environ, "start_new_session": True, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, stdin=theirs, stdout=subprocess.DEVNULL, **options) as asking:
        assert b"PASSWORD (masked in the record)" in until(lambda: os.read(asking.stderr.fileno(), 999))
        os.write(ours, b"typed\n")
        asking.communicate(timeout=180)
    os.close(ours), os.close(theirs)
    assert logged(box)[0] == "typed"


def test_again_names_changed_packages_and_takes_the_settings_that_the_shell_gave(box):
    make(box.dir, {"site/library-1.0.dist-info/METADATA": ""})
    script = box.script("print('workers', len(Client().nthreads()))")
    file = box.job_file(run=f"python {script}", envs={"PYTHONPATH": f"{box.dir}/site"}, cluster={})
    job, _ = submit(box, file, env={"CPU_WORKER_PER_NODE": 3})
    (box.dir / "site/library-1.0.dist-info").rename(box.dir / "site/library-2.0.dist-info")
    _, done = submit(box, "--again", job, env={"CURATOR_CLUSTER_WORKERS": 1})
    assert "workers 3" in done.stdout
    assert "library 1.0 -> 2.0" in done.stderr and "library 1.0 -> 2.0" in done.stdout


def test_a_plain_run_has_a_record_too_and_can_be_run_again(box):
    box.write("value.py", "T = 1")
    script = "import value; print('seen', value.T, len(Client().nthreads()), sys.argv[1:])"
    box.cli("run", "--workers", 3, "--", "python", box.script(script), "it's $x").exits(0)
    box.write("value.py", "T = 22")
    _, done = submit(box, "--again", box.job)
    assert 'seen 1 3 ["it\'s $x"]' in done.stdout and "was not started by `submit`" in done.stderr


def test_shards_leads_to_the_record_of_a_job_whose_directory_a_later_one_has_taken(box):
    make(box.dir, {"value.py": "T = 1", "helper.py": "T = 1", "in/a.txt": "a"})
    file = box.job_file(run=f"python {box.script(SHARDS)}", cluster={"workers": 1, "job_dir": "job"})
    box.cli("submit", file, "--wait", "--env", "N=first").exits(0)
    box.cli("submit", "--again", "job", "--wait", "--env", "N=second").exits(0)
    (made_by,) = box.cli("shards", "out", "--json").json()["jobs"]
    assert "N: first" in (box.dir / made_by["record"] / "job.yaml").read_text()
    assert f"curator-cluster submit --again {box.dir}/job/earlier-" in box.cli("shards", "out").exits(0).stdout
    assert [entry["code"]["archive"] in os.listdir(box.dir / "job/record") for entry in entries(box.dir / "job")] == [1]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--again", "tests/data/job-0.2.0"], "has no record that you may read (it ran under an older release"),
        (["--again", ""], "--again needs a job"),
        ([], "give a job file, or --again"),
        (["job.yaml", "--again", "x"], "give a job file, or --again"),
        (["job.yaml", "--set", "snapshot=maybe"], "snapshot: 'maybe' is not valid"),
        (["job.yaml", "--max-running", "0"], "--max-running '0' is not valid"),
        (["job.yaml", "--sweep", "x"], "a sweep needs its limit"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(box, words, said):
    box.job_file(run="true"), box.copy("tests/data/job-0.2.0")
    assert said in box.cli("submit", *words).exits(2).stderr
    assert not (box.dir / "curator-jobs").exists()


def test_a_node_that_cannot_read_the_snapshot_runs_nothing(box):
    first = box.cli("submit", box.job_file(run=until_exists("release"))).exits(0).stdout.strip()
    job = box.cli("submit", box.job_file(snapshot=True, run="touch ran"), "--after", first).exits(0).stdout.strip()
    os.remove(f"{job}/.code/snapshot.json"), box.release()
    assert "cannot read the job's snapshot" in box.cli("wait", job).exits(125).stderr
    assert not (box.dir / "ran").exists()


WARM = """
    import curator_cluster as cc
    client = Client()
    def read():
        import warm, tool.part
        return warm.T, tool.part.T, open("conf.yaml").read()
    print("seen", *client.run(read).values())
    cc.stage("next", fork=False)
    print("seen", *client.run(read).values())
"""


def test_a_snapshot_holds_for_warm_imports_new_workers_and_an_install_by_setuptools(box):
    """`pip install -e` of a flat project writes an import hook, and puts no folder on the path."""
    tree = {"w/warm.py": "T = 1", "w/conf.yaml": "1", "far/tool/__init__.py": "", "far/tool/part.py": "T = 1"}
    make(box.dir, tree | {"far/pyproject.toml": "[project]\nname = 'tool'\nversion = '1'"}), box.script(WARM, "w/p.py")
    site = environment_beside_ours(box)
    environments.uv("pip", "install", "--python", box.dir / "env", "--editable", box.dir / "far")
    assert list(site.glob("__editable__*finder.py"))
    spoil = "for file in *.py *.yaml ../far/tool/part.py; do echo 22 > $file; done"
    work = {"name": "b", "run": "python p.py", "cluster": {"workers": 1, "warm_imports": "warm"}}
    activate = f"PATH={box.dir}/env/bin:$PATH"
    file = box.job_file(snapshot=True, workdir="w", activate=activate, stages=[{"name": "a", "run": spoil}, work])
    job, done = submit(box, file)
    assert done.stdout.count("seen (1, 1, '1')") == 2 and "tool==1" in entries(job)[1]["packages"]


def test_a_job_that_never_started_can_be_run_again_and_so_can_that_one_in_another_folder(box):
    make(box.dir, {"w/value.py": "T = 1", "w/run.sh": SHOW, "mine/x": ""})
    failed, _ = submit(box, box.job_file(run="false"), code=1)
    never, _ = submit(box, box.job_file(workdir="w", run="bash run.sh"), "--after", failed, code=125)
    box.write("w/value.py", "T = 22")
    second, _ = submit(box, "--again", never)
    shutil.rmtree(never), shutil.rmtree(second / ".code")  # which a colleague could not read
    submit(box, "--again", second, "--set", "workdir=mine")
    assert logged(box, "w/log") == logged(box, "mine/log") == ["1"]


def test_a_colleagues_job_does_not_take_the_directory_that_the_file_names(box):
    box.cli("submit", box.job_file(run="true", cluster={"Job-Dir": "job", "mode": "per-node"}), "--wait").exits(0)
    submit(box, "--again", "job", env={"LOGNAME": "colleague"})
    assert not list(box.dir.glob("job/earlier-*"))


def test_a_script_that_has_lost_the_snapshot_and_differs_from_it_gets_no_task_run(box):
    box.script("Client().submit(abs, 1).result()", "p.py")
    run = "echo '# edited' >> p.py; env -u PYTHONPATH python p.py"
    _, done = submit(box, box.job_file(snapshot=True, run=run, cluster={"workers": 1}), code=1)
    assert "snapshot, which has another p.py than this script's" in done.stdout

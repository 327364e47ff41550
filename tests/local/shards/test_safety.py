"""What `map_shards` takes as input, what it refuses before any work, and how live runs share an output."""

import contextlib
import errno
import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import curator_cluster as cc
from curator_cluster.errors import BadInput
from curator_cluster.shards import arguments, claims
from curator_cluster.shards.storage import Storage, disk
from support.harness import PATIENCE, require, until
from support.sharding import (
    holding,
    make,
    outputs,
    shards_command,
    snapshot,
    starts,
    upper,
    waiting_for_file,
    withdrawn,
)


@pytest.mark.parametrize(
    ("inputs", "suffix", "names"),
    [
        ("in/*.gz", "parquet", ["b.parquet"]),
        ("in/**/*.jsonl", None, ["part.0.jsonl", "x/a.jsonl", "y/a.jsonl"]),
        ("in/*/a.jsonl", ".txt", ["x/a.txt", "y/a.txt"]),
        ("i?/part*", ".txt", ["in/part.0.txt"]),
        ("in/*", "", ["b", "part.0", "x", "y"]),
        ("in/*/", None, ["x", "y"]),
        ("in/**", None, ["b.JSONL.gz", "part.0.jsonl", "x/a.jsonl", "y/a.jsonl"]),
        ("in/**/*", None, ["b.JSONL.gz", "part.0.jsonl", "x/a.jsonl", "y/a.jsonl"]),
        (["in/x"], ".tar", ["x.tar"]),
        ("in/_*", None, ["_meta.jsonl"]),
        ("in/x/a.jsonl", "_de.jsonl", ["a_de.jsonl"]),
        (iter(["in/x/a.jsonl", Path("in/b.JSONL.gz")]), None, ["a.jsonl", "b.JSONL.gz"]),
        (Path("in/y"), None, ["a.jsonl"]),  # whose link leads back
    ],
)
def test_the_names_of_outputs(inputs, suffix, names):
    make("x/a.jsonl", "y/a.jsonl", "b.JSONL.gz", "part.0.jsonl", "_meta.jsonl")
    if inputs == Path("in/y"):
        Path("in/y/again").symlink_to(".")
    assert [one.name for one in cc.map_shards(upper(), inputs, "out", suffix=suffix, dry_run=True).todo] == names


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"inputs": ["in/x/a.txt", "in/y/a.txt"]}, "would share the output"),
        ({"inputs": ["in/b.txt", "in/b.txt"]}, "would share the output"),
        ({"suffix": ".parquet"}, r"b\.json and .*b\.txt would share the output"),
        ({"output": "in/out"}, "lies inside the inputs"),
        ({"output": "in"}, "lies inside the inputs"),
        ({"output": "link/out"}, "lies inside the inputs"),
        ({"inputs": "in/**/*.txt", "output": "in/out"}, "lies inside the inputs"),
        ({"inputs": "in/*.txt", "output": "in"}, "lies inside the inputs"),
        ({"inputs": ["in/b.txt"], "output": "in"}, "lies inside the inputs"),
        ({"inputs": "nest/in", "output": "nest"}, "would replace the input"),
        ({"inputs": []}, "no inputs"),
        ({"inputs": "in/*.csv"}, "no inputs: no file matches"),
        ({"inputs": "empty"}, "no inputs"),
        ({"inputs": "missing"}, "cannot read the input .*missing"),
        ({"inputs": ["/dev/null"]}, "neither a file nor a folder"),
        ({"inputs": ""}, "must be a path"),
        ({"inputs": 7}, "must be a path"),
        ({"inputs": "s4://bucket/shards"}, "fsspec does not know"),
        ({"inputs": "zip::s3://bucket/a.zip"}, "a chain of URLs"),
        ({"inputs": "memory://shards"}, "no other process sees"),
        ({"inputs": "s3://"}, "names no single bucket"),
        ({"inputs": "s3://*/shards"}, "names no single bucket"),
        ({"inputs": "http://127.0.0.1:9/shards/"}, "a web server lists none"),
        ({"inputs": "http://127.0.0.1:9/*.txt"}, "a web server lists none"),
        ({"inputs": "sftp://me:hunter22@127.0.0.1:9/shards"}, "holds a password, which would be recorded: pass it"),
        ({"output": "http://127.0.0.1:9/out"}, "can only read"),
        ({"output": "hf://datasets/me/out"}, "can only read"),
        ({"inputs": "hf://a/b", "output": "s3://c", "storage_options": {"token": "x"}}, "must say which it is for"),
        ({"storage_options": {"s3://bucket/folder": {}}}, "use the bucket, s3://bucket"),
        ({"output": "file"}, "cannot write to"),
        ({"suffix": "a/b"}, "suffix"),
        ({"retries": -1}, "retries"),
        ({"max_failed": "all"}, "max_failed"),
        ({"timeout": 0}, "timeout"),
        ({"function": "upper"}, "function must take"),
        ({"function": lambda source: None}, "function must take"),
        ({"side": {"dropped": "audit"}}, "function must take .source, target, dropped=."),
        ({"side": "audit"}, "side="),
        ({"side": {"dropped": "out"}}, "a folder of their own"),
        ({"side": {"dropped": "in/audit"}, "function": lambda *_, dropped: None}, "lies inside the inputs"),
        ({"state": "in/state"}, "the state .* lies inside the inputs"),
        ({"state": "."}, "would hold the output"),
        ({"orphans": "delete"}, "orphans"),
        ({"redo_limit": "soon"}, "redo_limit"),
        ({"limit": -1}, "limit"),
        ({"accept": 1234}, "accept"),
        ({"storage_options": "anon"}, "storage_options must be a dictionary"),
        ({"function": lambda *_, held=threading.Lock(): None}, "cannot be sent to the workers"),  # noqa: B008
    ],
)
def test_bad_input_is_refused_before_any_work(client, arguments, words):
    make("x/a.txt", "y/a.txt", "b.txt", "b.json")
    make("a.txt", "in/a.txt", folder="nest/in")
    make("_SUCCESS", folder="empty")
    Path("link").symlink_to("in"), Path("file").touch()
    function, before = upper(), sorted(Path().rglob("*"))
    with pytest.raises(BadInput, match=words):
        cc.map_shards(**{"function": function, "inputs": "in", "output": "out", **arguments})
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("inputs", ["in", "in/**/*.txt", "in/*/*.txt", "in/*", ["in/b/x.txt"]], ids=str)
@pytest.mark.parametrize("fault", ["cannot be read", "is not mounted"])
def test_a_folder_that_cannot_be_read_is_an_error_however_the_inputs_are_given(box, inputs, fault):
    require(os.getuid() == 0, "root, to become another user")
    os.chdir(box.dir)
    make("a/x.txt", "b/x.txt")
    if fault == "cannot be read":
        os.chmod("in/b", 0)
    else:
        os.rename("in/b", "away"), os.symlink("/mnt/none/b", "in/b")
    cc.map_shards(upper(), "in/a", "out", dry_run=True)  # the other user may not be able to import what it needs
    function = upper()
    os.seteuid(65534)
    try:
        with pytest.raises(BadInput, match=r"cannot read the input \S+/in/b"):
            cc.map_shards(function, inputs, "out", dry_run=True)
    finally:
        os.seteuid(0)


def as_folder(source, target):
    target.mkdir()
    (target / "part").write_text(source.name)


def link(name, to):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).symlink_to(Path(to).absolute())


COLLISIONS = {
    "the inputs' own folder": (["data/wiki/wiki.jsonl"], [], "data/wiki/*.jsonl", "data", "would replace the input"),
    "another's folder": (["in/a.zip", "in/a/b.zip"], [], "in", "out", "would replace, hold or lie in an output of"),
    "the user's file": (["in/a.zip", "out/a"], [], "in", "out", r"did not write \S+/out/a,"),
    "the user's folder": (["in/a.zip", "out/a/notes"], [], "in", "out", r"did not write \S+/out/a,"),
    "the user's file above": (["in/x/a.zip", "out/x"], [], "in", "out", r"did not write \S+/out/x,"),
    "the user's broken link": (["in/a.zip"], [("out/a", "none")], "in", "out", "did not write"),
    "an input by a link": (["out/a"], [("in/a.zip", "out/a")], "in", "out", "would replace the input"),
    "a link into the inputs": (["in/x/a.zip"], [("out/x", "in/x")], "in", "out", "lies inside the inputs"),
    "a link into the output": (["in/a.zip", "out/b"], [("in/x", "out")], "in", "out", "lies inside the inputs"),
    "two folders that are one": (
        ["in/x/a.zip", "in/y/a.zip", "out/x/n"],
        [("out/y", "out/x")],
        "in",
        "out",
        "an output of",
    ),
    "an input that is a folder": (["data/x/a.zip"], [], "data/*", "data/x/out", "lies inside the inputs"),
    "a future input": (["data/x/a.zip"], [], "data/*/*", "data/out", "lies inside the inputs"),
}


@pytest.mark.parametrize(("files", "links", "inputs", "output", "words"), COLLISIONS.values(), ids=COLLISIONS)
def test_an_output_never_replaces_or_holds_what_is_not_its_own(client, files, links, inputs, output, words):
    make(*files, folder=".")
    for name, to in links:
        link(name, to)
    before = snapshot()
    with pytest.raises(BadInput, match=words):
        cc.map_shards(as_folder, inputs, output, suffix="")
    assert snapshot() == before


def test_an_output_may_lie_beside_the_folders_of_a_pattern_but_is_never_its_own_input(client):
    make("wiki/a.txt", folder="data")
    assert [cc.map_shards(upper(), "data/*/*.txt", "data/out").done for _ in range(2)] == [1, 0]
    link("data/again", "data/out/wiki")
    with pytest.raises(BadInput, match="would replace the input"):
        cc.map_shards(upper(), "data/*/*.txt", "data/out")


def test_the_state_keeps_no_credential_that_an_error_quotes(client, monkeypatch):
    make("a.txt"), monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    (failed,) = cc.map_shards(upper(on_a="raise KeyError('hf_abcdefgh')"), "in", "out", retries=0, max_failed=1).failed
    assert failed.cause == "KeyError: '<HF_TOKEN>'"
    assert not any("hf_abc" in path.read_text() for path in Path("out/.shards/records").iterdir())


def test_a_second_corpus_with_the_same_names_costs_the_first_nothing(client):
    make("a.txt"), make("a.txt", folder="second")
    Path("second/a.txt").write_text("b.txt"), os.utime("in/a.txt", (1, 1)), os.utime("second/a.txt", (1, 1))
    cc.map_shards(upper(), "in", "out")
    with pytest.raises(BadInput, match=r"out/a.txt belongs to the input \S+/in/a.txt, and \S+/second/a.txt would"):
        cc.map_shards(upper(), "second", "out", version=2, orphans="remove")
    os.remove("in/a.txt")
    for orphans, words in [(None, "is gone"), ("keep", "belongs to")]:
        with pytest.raises(BadInput, match=words):
            cc.map_shards(upper(), "second", "out", orphans=orphans)
    cc.map_shards(upper(), "second", "out", orphans="remove")
    assert (outputs(), withdrawn()) == ({"a.txt": "B.TXT"}, ["A.TXT"])


@pytest.mark.parametrize(
    ("sidecar", "words"),
    [("README", "did not write"), ("b.txt", "an output of"), ("stats.json", "an output of")],
)
def test_a_sidecar_takes_no_name_that_is_not_its_own(client, sidecar, words):
    make("a.txt", "b.txt"), make("README", folder="out")
    fault = f"target.with_name({sidecar!r}).write_text('sidecar')"
    with pytest.raises(BadInput, match=words):
        cc.map_shards(upper(on_a=fault, on_b=fault), "in", "out")
    kept = outputs()
    assert kept.pop("README") == "README" and len(kept.keys() & {"a.txt", "b.txt"}) < 2
    assert kept.get("b.txt", "B.TXT") == "B.TXT"


def test_what_the_user_has_put_into_an_output_is_never_lost(client):
    make("a.txt", "b.txt")
    cc.map_shards(as_folder, ["in/a.txt"], "out"), cc.map_shards(upper(), ["in/b.txt"], "out")
    make("a.txt/notes", folder="out"), Path("out/b.txt").write_text("edited by hand")
    assert cc.map_shards(as_folder, ["in/a.txt"], "out").skipped == 1
    with pytest.raises(BadInput, match=r"did not write \S+/out/a.txt/notes"):
        cc.map_shards(upper(), "in", "out")
    os.rename("out/a.txt/notes", "notes"), cc.map_shards(upper(), "in", "out")
    assert withdrawn() == ["a.txt", "edited by hand"]


def test_two_outputs_cannot_share_a_state_and_one_whose_state_is_lost_is_not_replaced(client):
    make("a.txt")
    cc.map_shards(upper(), "in", "out", state="state")
    with pytest.raises(BadInput, match="give each output its own"):
        cc.map_shards(upper(), "in", "other", state="state")
    with pytest.raises(BadInput, match="did not write"):
        cc.map_shards(upper(), "in", "out")
    assert (os.listdir("out"), shards_command("state")["done"]) == (["a.txt"], 1)


def test_a_side_the_state_and_a_subfolder_may_each_lie_on_another_file_system(client, tmpfs):
    make("a.txt", "far/b.txt")
    link("out/far", far := tmpfs("far", "1m"))
    options = {"side": {"copy": (side := tmpfs("side", "1m"))}, "state": (state := tmpfs("state", "1m") / "s")}

    def both(source, target, copy):
        target.write_text("target"), copy.write_text("copy")

    cc.map_shards(both, "in", "out", **options), os.remove("in/a.txt")
    cc.map_shards(both, "in", "out", orphans="remove", **options)
    assert (outputs(far), outputs(side)) == ({"b.txt": "target"}, {"far/b.txt": "copy"})
    assert sorted(path.read_text() for path in state.rglob("*.withdrawn")) == ["copy", "target"]


def test_if_one_file_of_a_shard_cannot_be_published_none_is(client, monkeypatch):
    make("a.txt")
    move = disk.move
    with monkeypatch.context() as patch, pytest.raises(cc.Problem, match="No such file"):
        patch.setattr(disk, "move", lambda source, target: move(source + "x" * source.endswith(".txt"), target))
        cc.map_shards(upper(on_a="target.with_suffix('.idx').touch()"), "in", "out")
    assert (outputs(), cc.map_shards(upper(), "in", "out").done) == ({}, 1)


def test_a_live_run_refuses_only_a_shared_shard_and_its_output_is_no_input_yet(box, client):
    run, script = holding(box)
    with pytest.raises(BadInput, match=f"another run .process {run.popen.pid} on .* has 1 of these shards, such as 45"):
        cc.map_shards(upper(), ["in/45.txt"], "out")
    make("77.txt", "78.txt", folder="more")
    assert "done=2" in box.start("python", script, "more").exits(0).stdout
    with pytest.raises(BadInput, match="has not finished"):
        cc.map_shards(upper(), "out", "two")
    assert cc.map_shards(upper(), ["out/77.txt", "out/78.txt"], "two").done == 2
    box.release()
    assert "done=60" in run.exits(0).stdout
    assert (shards_command()["done"], len(outputs())) == (62, 62)


def test_of_runs_that_begin_together_exactly_one_gets_a_shard():
    layout = arguments.layout_of(Storage(), "out", None, None)
    layout.make()
    together, all_decided = threading.Barrier(4), threading.Barrier(4)

    def claim(run):
        together.wait(PATIENCE)
        with contextlib.ExitStack() as stack:
            try:
                return bool(stack.enter_context(claims.Claim(layout, run, {"shared", run})))
            except BadInput:
                return False
            finally:
                all_decided.wait(PATIENCE)

    with ThreadPoolExecutor(4) as threads:
        assert [sum(threads.map(claim, "abcd")) for _ in range(10)] == [1] * 10


@pytest.mark.parametrize(
    ("owner", "beats", "is_refused"),
    [
        ({}, "yes", True),
        ({}, "no", False),
        ({}, "after a failed read", True),
        ({}, "during a read that outlasts the watch", True),
        ({"slurm_job": "7", "restart": 0}, "yes", False),  # we are its requeue
        ({"slurm_job": "7", "restart": 1}, "yes", True),
        ({"host": claims.hostname(), "namespace": "another"}, "yes", True),
    ],
)
def test_the_claim_of_a_run_elsewhere_holds_while_it_beats(monkeypatch, owner, beats, is_refused):
    monkeypatch.setattr(
        claims, "HEARTBEAT_STALE_AFTER", 1 if beats in ("no", "during a read that outlasts the watch") else PATIENCE
    )
    monkeypatch.setenv("SLURM_JOB_ID", "7"), monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    (layout := arguments.layout_of(Storage(), "out", None, None)).make()
    claim = {"owner": {"host": "n9", "pid": 4, **owner}, "work_folders": [], "names": ["a"]}
    Path("out/.shards/runs/other.claim").write_text(json.dumps(claim))
    old, new = (claims.Beat(time.time() + later, is_granted=True) for later in (0, 1))
    first = {"yes": [old] * 2, "no": [], "after a failed read": [None] * 4 + [old] * 2}.get(beats, [old] * 2 + ["slow"])
    answers = iter(first)

    def read(*_):
        answer = next(answers, old if beats == "no" else new)
        return (time.sleep(1.1), old)[1] if answer == "slow" else answer

    monkeypatch.setattr(claims.Claim, "_beat_of", read)
    refusal = pytest.raises(BadInput, match="process 4 on") if is_refused else contextlib.nullcontext()
    with refusal, claims.Claim(layout, "ours", {"a"}):
        pass
    assert os.listdir("out/.shards/runs") == ["other.claim"] * is_refused


def test_a_run_whose_claim_was_taken_while_it_slept_ends(box):
    run, _ = holding(box)
    next(Path("out/.shards/runs").glob("*.claim")).unlink()
    assert "another run has taken over" in run.exits(1).stderr


def test_after_a_spell_of_a_read_only_disk_the_same_python_goes_on(client, tmpfs):
    make("a.txt")
    output = tmpfs("disk", "1m")

    def remount(mode):
        return not subprocess.run(["mount", "-o", f"remount,{mode}", output]).returncode

    with ThreadPoolExecutor() as threads:
        call = threads.submit(cc.map_shards, upper(on_a=waiting_for_file("go")), "in", output, client=client)
        until(starts), until(lambda: remount("ro")), Path("go").touch()
        assert "Read-only file system" in str(call.exception(PATIENCE))
    remount("rw")
    assert (cc.map_shards(upper(), "in", output).done, outputs(output)) == (1, {"a.txt": "A.TXT"})


@pytest.mark.parametrize("meddling", ["makes the folder first", "removes the folder again"])
def test_a_withdrawal_is_not_lost_when_another_thread_or_run_uses_the_same_folder(client, monkeypatch, meddling):
    def replace(source, target):
        folder = os.path.dirname(target)
        if "/withdrawn/" not in str(target) or os.path.isdir(folder) == (meddling == "makes the folder first") or met:
            return os.rename(source, target)
        met.append(os.rmdir(folder) if os.path.isdir(folder) else os.makedirs(folder))
        raise FileNotFoundError(errno.ENOENT, "No such file or directory")

    make("a.txt", "de/b.txt"), cc.map_shards(upper(), "in", "out"), os.remove("in/de/b.txt")
    met = []
    monkeypatch.setattr(os, "replace", replace)
    cc.map_shards(upper(), "in", "out", orphans="remove")
    assert (outputs(), withdrawn(), len(met)) == ({"a.txt": "A.TXT"}, ["DE/B.TXT"], 1)


def test_an_output_that_cannot_be_withdrawn_ends_the_call_and_is_withdrawn_by_the_next(client, monkeypatch):
    def failing(*_):
        raise NotADirectoryError(errno.ENOTDIR, "Not a directory")

    make("a.txt", "b.txt"), cc.map_shards(upper(), "in", "out"), os.remove("in/b.txt")
    with monkeypatch.context() as patch, pytest.raises(cc.Problem, match="Not a directory"):
        patch.setattr(disk, "move", failing)
        cc.map_shards(upper(), "in", "out", orphans="remove")
    cc.map_shards(upper(), "in", "out", orphans="remove")
    assert (outputs(), withdrawn()) == ({"a.txt": "A.TXT"}, ["B.TXT"])

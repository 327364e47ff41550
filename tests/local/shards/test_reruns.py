"""What a rerun of `map_shards` does again, skips, withdraws or refuses. test_model.py has random histories."""

import functools
import gzip
import importlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import dask.bag
import pytest
from click.testing import CliRunner
from distributed import Client

import curator_cluster as cc
from curator_cluster import cli
from curator_cluster.shards import state
from support.harness import ROOT
from support.sharding import (
    cluster,
    make,
    outputs,
    shards_command,
    snapshot,
    starts,
    upper,
    withdrawn,
)

NAMES = ("a.txt", "b.txt", "de/a.txt")
FIRST = {name: name.upper() for name in NAMES}


def repeating(times):
    def repeat(source, target, times):
        target.write_text(source.read_text() * times)
        return {"files": 1}

    return functools.partial(repeat, times=times)


def test_a_first_run_and_one_with_nothing_to_do(client, capsys):
    make(*NAMES, ".hidden", "_SUCCESS", ".git/config")
    first = cc.map_shards(upper(), "in", "out")
    assert (first.done, first.skipped, first.failed, first.counters) == (3, 0, [], {"files": 3, "bytes": 18})
    assert (outputs(), first.outputs) == (FIRST, [Path("out", name).absolute() for name in NAMES])
    assert re.search(r"left out 3 inputs whose name begins with \. or _, such as \S+/in/\.git", capsys.readouterr().err)
    assert sorted(dask.bag.read_text("out/*").compute(scheduler="sync")) == ["A.TXT", "B.TXT"]

    function, before = upper(), (starts(), snapshot())[1]
    again = cc.map_shards(function, "in", "out")
    assert (again.done, again.skipped, again.counters, again.outputs) == (0, 3, first.counters, first.outputs)
    assert (snapshot(), again.todo, again.seconds) == (before, [], 0)
    assert "3 of 3 shards already done, and skipped; nothing to do" in capsys.readouterr().err


def keeping_time(path, text):
    status = os.stat(path)
    Path(path).write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def copy_over(folder):
    shutil.copytree(folder, "copy", copy_function=shutil.copyfile), shutil.rmtree(folder), os.rename("copy", folder)


CHANGES = {
    "a new input": (lambda: make("c.txt"), ["c.txt"], "1 to do: 1 new"),
    "a longer input": (lambda: Path("in/b.txt").write_text("much longer"), ["b.txt"], "1 to do: 1 changed"),
    "other bytes": (lambda: Path("in/b.txt").write_text("B.txt"), ["b.txt"], "1 changed"),
    "other bytes at the old time": (lambda: keeping_time("in/b.txt", "x.txt"), ["b.txt"], "1 changed"),
    "only the time": (lambda: os.utime("in/b.txt", (1, 1)), [], "nothing to do"),
    "the same bytes again": (lambda: make("b.txt"), [], "nothing to do"),
    "copied inputs": (lambda: copy_over("in"), [], "nothing to do"),
    "a copied output": (lambda: copy_over("out"), [], "nothing to do"),
    "a missing output": (lambda: Path("out/b.txt").unlink(), ["b.txt"], "1 with a missing or damaged output"),
    "a cut output": (lambda: os.truncate("out/b.txt", 2), ["b.txt"], "1 with a missing or damaged output"),
}


@pytest.mark.parametrize(("change", "again", "said"), CHANGES.values(), ids=CHANGES)
def test_only_what_has_changed_is_done_again_and_a_dry_run_says_so_first(client, capsys, change, again, said):
    make(*NAMES)
    cc.map_shards(function := upper(), "in", "out"), starts(), change()
    before, dry = snapshot(), cc.map_shards(function, "in", "out", dry_run=True)
    assert ([one.source.name for one in dry.todo], dry.seconds > 0, snapshot()) == (again, bool(again), before)
    assert (cc.map_shards(function, "in", "out").done, list(starts())) == (len(again), again)
    assert capsys.readouterr().err.count(said) == 2
    assert outputs() == {name: text.upper() for name, text in outputs("in").items()}
    cc.map_shards(function, "in", "out")
    assert "comparing" not in capsys.readouterr().err  # no input is read a second time


def test_a_dry_run_needs_no_cluster_and_has_no_time_without_timings():
    make(*NAMES)
    result = cc.map_shards(repeating(1), "in", "out", dry_run=True)
    assert [(one.source, one.reason) for one in result.todo] == [
        (Path("in", n).absolute(), "the input is new") for n in NAMES
    ]
    assert (result.seconds, os.listdir()) == (None, ["in"])


@pytest.mark.parametrize("move", ["the project", "the inputs", "the output", "a copy of the inputs", "a link"])
def test_what_has_only_moved_is_skipped(client, move):
    make(*NAMES, folder="project/in")
    cc.map_shards(repeating(1), "project/in", "project/out")
    inputs, output = "project/in", "project/out"
    if move == "the project":
        os.renames("project", "far/away")
        inputs, output = "far/away/in", "far/away/out"
    elif move == "the output":
        os.renames(output, output := "far/away/out")
    else:
        how = {"the inputs": os.rename, "a copy of the inputs": shutil.copytree, "a link": os.symlink}[move]
        how(inputs, inputs := "raw")
    assert cc.map_shards(repeating(1), inputs, output).skipped == 3
    Path(inputs, "b.txt").write_text("new")
    assert cc.map_shards(repeating(1), inputs, output).done == 1


def test_a_folder_that_has_moved_may_have_a_changed_input_too(client):
    make(*NAMES)
    cc.map_shards(repeating(1), "in", "out"), os.rename("in", "raw"), Path("raw/b.txt").write_text("new")
    assert (cc.map_shards(repeating(1), "raw", "out").done, outputs()["b.txt"]) == (1, "new")


def test_a_changed_function_is_done_again_up_to_redo_limit_and_a_version_at_any_cost(client, capsys):
    make(*NAMES)
    assert [cc.map_shards(repeating(times), "in", "out").done for times in (1, 1, 2)] == [3, 0, 3]
    assert "3 to do: `times` was 1, is 2" in capsys.readouterr().err
    before = snapshot()
    for dry_run in (False, True):
        with pytest.raises(cc.Problem, match=r"`times` was 2, is 3\. Doing 3 shards .* redo_limit allows 0 s.*accept="):
            cc.map_shards(repeating(3), "in", "out", redo_limit=0, dry_run=dry_run)
    assert snapshot() == before
    assert [cc.map_shards(repeating(3), "in", "out", one, redo_limit=0).done for one in (2, "2", None)] == [3, 0, 3]
    assert "`version` was None, is 2" in capsys.readouterr().err
    assert (outputs()["a.txt"], withdrawn()) == ("a.txt" * 3, [])


def accept_code(function, **options):
    with pytest.raises(cc.Problem) as refusal:
        cc.map_shards(function, "in", "out", redo_limit=0, **options)
    return re.search(r'accept="(.*?)"', str(refusal.value))[1]


def test_accept_keeps_the_outputs_across_that_one_change(client):
    make(*NAMES)
    cc.map_shards(repeating(1), "in", "out")
    code = accept_code(repeating(2))
    assert accept_code(repeating(3), accept=code) != code
    make("c.txt")
    assert [cc.map_shards(repeating(2), "in", "out", redo_limit=0, accept=one).done for one in (code, None)] == [1, 0]
    assert (shards_command()["outdated"], outputs()["a.txt"], outputs()["c.txt"]) == (0, "a.txt", "c.txtc.txt")
    assert cc.map_shards(repeating(3), "in", "out", accept=accept_code(repeating(3))).done == 0
    assert cc.map_shards(repeating(4), "in", "out", accept=code).done == 4
    assert cc.map_shards(repeating(2), "in", "out", accept=code).done == 4


def test_accept_true_never_compares_and_hides_no_change_from_a_later_call(client):
    make(*NAMES)
    assert [cc.map_shards(repeating(times), "in", "out", accept=True).done for times in (1, 2)] == [3, 0]
    assert (shards_command()["outdated"], cc.map_shards(repeating(2), "in", "out").done) == (0, 3)


def test_limit_takes_a_sample_and_a_change_that_is_taken_back_costs_only_the_sample(client):
    make(*NAMES)
    sample = cc.map_shards(repeating(1), "in", "out", limit=1)
    assert (sample.done, [one.name for one in sample.todo], sample.seconds > 0) == (1, ["b.txt", "de/a.txt"], True)
    assert (cc.map_shards(repeating(1), sample.todo, "out").done, sorted(outputs())) == (2, list(NAMES))
    tried = cc.map_shards(repeating(2), "in", "out", limit=1)
    assert (len(tried.outputs), tried.todo[0].reason) == (1, "the function has changed: `times` was 1, is 2")
    assert [shards_command()[key] for key in ("done", "outdated")] == [1, 2]
    assert (cc.map_shards(repeating(1), "in", "out").done, outputs()) == (1, outputs("in"))


def test_an_input_that_is_gone_needs_a_choice_and_one_that_is_left_out_does_not(client):
    make(*NAMES)
    cc.map_shards(function := upper(), "in", "out")
    assert cc.map_shards(function, "in/a*", "out", orphans="remove").outputs == [Path("out/a.txt").absolute()]
    shutil.rmtree("in/de")
    with pytest.raises(cc.Problem, match=r'1 input that is gone: \S+/in/de/a.txt.*orphans="remove".*orphans="keep"'):
        cc.map_shards(function, "in", "out")
    assert (cc.map_shards(function, "in", "out", orphans="keep").counters["files"], outputs()) == (2, FIRST)
    cc.map_shards(function, "in", "out", orphans="remove")
    assert (sorted(os.listdir("out")), withdrawn()) == ([".shards", "a.txt", "b.txt"], ["DE/A.TXT"])
    assert sorted(path.name for path in Path("out").rglob("*.txt")) == ["a.txt", "b.txt"]
    make("de/a.txt")
    assert (cc.map_shards(function, "in", "out").done, outputs()) == (1, FIRST)


def test_an_input_that_is_gone_with_its_output_needs_no_choice(client):
    make(*NAMES)
    cc.map_shards(upper(), "in", "out"), os.remove("in/b.txt"), os.remove("out/b.txt")
    assert (cc.map_shards(upper(), "in", "out").skipped, shards_command()["outdated"]) == (2, 0)


def test_another_suffix_leaves_no_output_under_its_old_name(client):
    make(*NAMES)
    cc.map_shards(upper(), "in", "out"), cc.map_shards(upper(), "in", "out", suffix=".md")
    assert (sorted(outputs()), len(withdrawn())) == (["a.md", "b.md", "de/a.md"], 3)


@pytest.mark.parametrize("as_given", [lambda one: one, lambda one: one.source], ids=["failed", "its sources"])
def test_a_shard_that_is_tried_again_from_a_list_keeps_its_name(client, as_given):
    make(*NAMES)
    result = cc.map_shards(upper(on_a="assert source.parent.name != 'de'"), "in", "out", retries=0, max_failed=1)
    assert (cc.map_shards(upper(), map(as_given, result.failed), "out").done, outputs()) == (1, FIRST)
    assert cc.map_shards(upper(), "in", "out").done == 0


def chain(function, **options):
    first = cc.map_shards(function, "in", "out", retries=0, max_failed=3, **options)
    return [first.done, *(cc.map_shards(repeating(1), a, b).done for a, b in [("out", "two"), ("two", "three")])]


@pytest.mark.parametrize("own_state", [False, True])
def test_equal_bytes_stop_a_rerun_and_a_withdrawal_goes_down_the_chain(client, capsys, own_state):
    options = {"state": "elsewhere"} if own_state else {}
    make(*NAMES)
    assert [chain(upper(), version=version, **options) for version in (1, 2)] == [[3, 3, 3], [3, 0, 0]]
    assert chain(upper(on_b="1 / 0"), version=3, **options) == [2, 0, 0]
    assert "out lacks 1 shard that map_shards has set aside (b.txt)" in capsys.readouterr().err
    assert sorted(outputs("three")) == sorted(outputs()) == ["a.txt", "de/a.txt"]
    assert (shards_command()["failed"], Path("out/.shards").exists()) == (1, not own_state)
    assert chain(upper(on_a="1 / 0", on_b="1 / 0"), version=4, **options) == [0, 0, 0]
    assert (outputs("three"), len(withdrawn("three"))) == ({}, 3)


def unfinished():
    with pytest.raises(cc.ShardsFailed):
        cc.map_shards(upper(on_a="time.sleep(0.2); 1 / 0", on_b="time.sleep(0.2); 1 / 0"), "in", "out", 2, retries=0)


UPSTREAM = {
    "it has not finished": (unfinished, "has not finished .*/out: .* run it again"),
    "a sample of a new function": (lambda: cc.map_shards(repeating(2), "in", "out", limit=1), "outdated.*function"),
    "a part by a new version": (lambda: cc.map_shards(upper(), ["in/b.txt"], "out", 2), "outdated.*`version` was"),
    "its input has changed": (lambda: Path("in/b.txt").write_text("other"), r"outdated.*b.txt \(the input has changed"),
    "an output is cut": (lambda: os.truncate("out/b.txt", 1), "outdated.*b.txt .*not of its recorded size"),
}


@pytest.mark.parametrize("given", ["folder", "pattern", "list"])
@pytest.mark.parametrize(("upset", "words"), UPSTREAM.values(), ids=UPSTREAM)
def test_the_output_of_another_call_is_refused_as_input_until_that_is_run_again(client, upset, words, given):
    make("a.txt", "b.txt", "c.txt", "d.txt")
    cc.map_shards(upper(), "in", "out"), upset()
    inputs = {"folder": "out", "pattern": "o*/*.txt", "list": sorted(Path("out").glob("*.txt"))}[given]
    with pytest.raises(cc.Problem, match=words):
        cc.map_shards(repeating(1), inputs, "2nd")
    assert not Path("2nd").exists()
    cc.map_shards(upper(), "in", "out")
    assert cc.map_shards(repeating(1), "out", "2nd").done == 4


def test_the_refusal_of_outputs_that_cannot_be_made_again_has_the_code_that_keeps_them(client):
    make(*NAMES)
    cc.map_shards(repeating(1), "in", "out"), os.remove("in/b.txt")
    cc.map_shards(repeating(2), "in", "out", orphans="keep")
    with pytest.raises(cc.Problem, match="holds outdated outputs") as refusal:
        cc.map_shards(repeating(1), "out", "two")
    cc.map_shards(repeating(2), "in", "out", orphans="keep", accept=re.search('accept="(.*?)"', str(refusal.value))[1])
    assert cc.map_shards(repeating(1), "out", "two").done == 3


def test_a_limit_and_inputs_that_were_cleared_away_are_no_reason_to_refuse(client, capsys):
    make(*NAMES)
    cc.map_shards(upper(), "in", "out", limit=2), shutil.rmtree("in")
    assert cc.map_shards(repeating(1), "out", "two").done == 2
    assert "out lacks 1 shard that `limit` has left to do (de/a.txt)" in capsys.readouterr().err


def writing(*lines):
    def write(source, target, **sides):
        exec("\n".join(lines), {"source": source, "target": target, **sides})
        return {}

    return write


BIN, IDX = "target.write_text('bin')", "target.with_suffix('.idx').write_text('idx')"
FOLDER = "target.mkdir(); (target / 'part.0').write_text('0')"
LANGUAGE = "(target.parent / 'en').mkdir(); (target.parent / 'en' / target.name).write_text('en')"
SHAPES = {
    "nothing": ([], {}),
    "a file": ([BIN], {"{}.bin": "bin"}),
    "a sidecar": ([BIN, IDX], {"{}.bin": "bin", "{}.idx": "idx"}),
    "a folder": ([FOLDER], {"{}.bin/part.0": "0"}),
    "a larger folder": ([FOLDER, "(target / 'part.1').write_text('1')"], {"{}.bin/part.0": "0", "{}.bin/part.1": "1"}),
    "a shared folder": ([LANGUAGE], {"en/{}.bin": "en"}),
}


@pytest.mark.parametrize("first", SHAPES)
def test_whatever_a_function_wrote_before_the_output_is_what_it_writes_now(client, first):
    make("a.txt", "b.txt")
    for shape in [one for second in SHAPES for one in (first, second)]:
        lines, files = SHAPES[shape]
        cc.map_shards(writing(*lines), "in", "out", suffix=".bin", retries=0)
        cc.map_shards(repeating(1), "out", "two")
        expected = {name.format(stem): text for name, text in files.items() for stem in "ab"}
        assert outputs() == outputs("two") == expected, shape
        assert all(path.is_file() or any(path.iterdir()) for path in Path("out").glob("[!.]*"))


def test_a_shard_is_published_with_its_sidecars_and_side_files_or_not_at_all(client):
    make("a.txt", "de/b.txt")
    options = {"suffix": ".bin", "side": {"dropped": "audit"}, "retries": 0, "max_failed": 1}
    lines = [BIN, IDX, "dropped.write_text('why')"]
    result = cc.map_shards(writing(*lines), "in", "out", **options)
    assert [path.name for path in result.outputs] == ["a.bin", "a.idx", "b.bin", "b.idx"]
    assert outputs("audit") == {"a.bin": "why", "de/b.bin": "why"}
    assert cc.map_shards(repeating(1), "audit", "counted").done == 2
    for lost in ("out/a.idx", "audit/a.bin"):
        os.remove(lost)
        assert (cc.map_shards(writing(*lines), "in", "out", **options).done, os.path.exists(lost)) == (1, True)
    cc.map_shards(writing(*lines, "assert source.stem == 'a'"), "in", "out", **options)
    cc.map_shards(repeating(1), "audit", "counted")
    assert (sorted(outputs()), list(outputs("audit")), list(outputs("counted"))) == (
        ["a.bin", "a.idx"],
        ["a.bin"],
        ["a.bin"],
    )
    cc.map_shards(writing(*lines), "in", "out", **{**options, "side": {"dropped": "out/_dropped"}})
    assert (outputs("audit"), outputs()["_dropped/de/b.bin"]) == ({}, "why")


def test_gzip_stores_the_real_name_so_that_outputs_are_equal_from_run_to_run(client):
    def pack(source, target):
        with gzip.GzipFile(target, "wb", mtime=0) as file:
            file.write(source.read_bytes())

    make("a.jsonl")
    cc.map_shards(pack, "in", "out", suffix=".jsonl.gz")
    assert Path("out/a.jsonl.gz").read_bytes()[10:18] == b"a.jsonl\0"


def test_a_folder_that_a_pattern_names_is_one_shard(client):
    def join(source, target):
        target.write_text("".join(path.read_text() for path in sorted(source.rglob("*.txt"))))

    make("x/a.txt", "x/deep/b.txt", "y/a.txt")
    steps = [
        lambda: None,
        lambda: copy_over("in"),
        lambda: make("y/b.txt"),
        lambda: os.rename("in/x/a.txt", "in/x/z.txt"),
    ]
    assert [(step(), cc.map_shards(join, "in/*", "out").done)[1] for step in steps] == [2, 0, 1, 1]
    assert outputs() == {"x": "x/deep/b.txtx/a.txt", "y": "y/a.txty/b.txt"}
    assert (cc.map_shards(repeating(1), "in", "out").done, outputs()) == (4, outputs("in"))
    assert (cc.map_shards(join, "in/*", "out").done, sorted(outputs())) == (2, ["x", "y"])


@pytest.mark.parametrize("then", ["", "; 1 / 0"], ids=["and returns", "and raises"])
@pytest.mark.parametrize("text", ["longer than before", "x.txt"])
def test_a_try_during_which_the_input_changes_does_not_count(client, text, then):
    make("a.txt")
    copy = f"was = source.stat(); source.write_text({text!r}); os.utime(source, ns=(0, was.st_mtime_ns))"
    result = cc.map_shards(
        upper(on_a=f"if source.read_text() == 'a.txt': time.sleep(0.02); {copy}{then}"), "in", "out", retries=0
    )
    assert (result.done, starts(), outputs()) == (1, {"a.txt": 2}, {"a.txt": text.upper()})
    assert cc.map_shards(upper(), "in", "out").done == 0


def test_an_input_that_keeps_changing_is_set_aside_and_one_that_gets_a_link_is_not(client):
    make("a.txt", "b.txt")
    function = upper(
        on_a="source.write_text(source.read_text() + '.')", on_b="os.link(source, target.with_suffix('.raw'))"
    )
    (failed,) = cc.map_shards(function, "in", "out", retries=0, max_failed=1).failed
    assert (failed.name, "keeps changing" in failed.cause, starts()["b.txt"]) == ("a.txt", True, 1)


RULES = """
import functools, os, pickle, threading
from dataclasses import dataclass
WORD = {word!r}
LOCK = threading.Lock()
MODEL = None
@dataclass
class Document:
    text: str
@functools.lru_cache
def word():
    return WORD + "!" * {marks}
def load():
    global MODEL
    MODEL = word()
def write(source, target):
    with LOCK:
        target.write_text(pickle.loads(pickle.dumps(Document(word()))).text)
"""


def imports_inside(source, target):
    from edited import rules

    rules.write(source, target)


def through_the_module(rules):
    return lambda source, target: (rules.load(), target.write_text(rules.MODEL))


@pytest.fixture
def edit(monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("edited", "edited.rules"):
            sys.modules.pop(name, None)

    def write(word, marks=0):
        make("__init__.py", folder="edited"), Path("edited/__init__.py").write_text("")
        Path("edited/rules.py").write_text(RULES.format(word=word, marks=marks))
        forget(), importlib.invalidate_caches()
        return importlib.import_module("edited.rules")

    yield write
    forget()


@pytest.mark.parametrize("way", [lambda rules: rules.write, through_the_module, lambda _: imports_inside])
@pytest.mark.parametrize("processes", [True, False])
def test_live_workers_run_a_module_as_it_is_now(client, edit, way, processes):
    make("a.txt", "b.txt")
    with cluster(n_workers=0 if processes else 1, processes=False) as made, Client(made) as in_this_process:
        own = client if processes else in_this_process
        edit("stale")
        own.run(lambda folder: (sys.path.insert(0, folder), bool(__import__("edited.rules"))), os.getcwd())
        for word, marks in [("old", 0), ("new", 0), ("new", 1)]:
            assert cc.map_shards(way(edit(word, marks)), "in", "out", client=own).done == 2
            assert set(outputs().values()) == {word + "!" * marks}
    if processes:  # and other tasks get back the module that they had
        assert set(own.run(lambda: sys.modules.pop("edited") and sys.modules.pop("edited.rules").WORD).values()) == {
            "stale"
        }


def test_workers_run_what_the_script_holds_even_if_the_file_says_otherwise(client, edit):
    make("a.txt")
    rules = edit("imported")
    rules.WORD = "set by the script"
    Path("edited/rules.py").write_text(RULES.format(word="edited since", marks=3))
    cc.map_shards(rules.write, "in", "out")
    assert outputs() == {"a.txt": "set by the script"}


def test_a_module_that_a_worker_cannot_import_fails_the_call_at_once_and_leaves_nothing_there(client, edit):
    make()
    rules = edit("word")
    Path("edited/rules.py").write_text("import only_on_the_login_node")
    with pytest.raises(cc.Problem, match=r"cannot run write .*No module named 'only_on_the_login_node'"):
        cc.map_shards(rules.write, "in", "out", max_failed=99)
    assert not any(client.run(lambda: any(hasattr(finder, "sources") for finder in sys.meta_path)).values())


def test_workers_get_the_variables_that_were_fingerprinted(client, monkeypatch, capsys):
    make("a.txt", "b.txt")
    for value in ("20", "40", None):
        monkeypatch.setenv("MIN_WORDS", value) if value else monkeypatch.delenv("MIN_WORDS")
        cc.map_shards(lambda _, target: target.write_text(os.environ.get("MIN_WORDS", "unset")), "in", "out")
        assert set(outputs().values()) == {value or "unset"}
    assert "2 to do: `$MIN_WORDS` was 20, is 40" in capsys.readouterr().err


def test_the_state_stays_small_over_many_runs_and_a_damaged_line_costs_no_other_shard(client, monkeypatch):
    monkeypatch.setattr(state, "MAX_FILES", 3)
    make()
    for version in range(6):
        cc.map_shards(upper(on_03="time.sleep(0.3)"), "in", "out", version)
    (file,) = Path("out/.shards/records").iterdir()
    assert len(file.read_text().splitlines()) == 12 + 3
    file.write_bytes(b"\xff\x00\n[]\n" + file.read_bytes()[:-9])
    with pytest.raises(cc.Problem, match=r"did not write \S+/out/11.txt"):
        cc.map_shards(upper(), "in", "out", 5)
    os.remove("out/11.txt")
    assert cc.map_shards(upper(), "in", "out", 5).done == 1


def test_shards_shows_what_a_folder_holds_and_what_made_it(client, monkeypatch):
    make(*NAMES, "\x1b[2J.txt")
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    cc.map_shards(upper(on_b="1 / 0"), "in", "out", "v1", retries=0, max_failed=1)
    monkeypatch.setenv("SLURM_JOB_ID", "42"), make("c.txt")
    cc.map_shards(upper(), ["in/c.txt"], "out", "v1")
    Path("in/\x1b[2J.txt").write_text("changed")
    shown = shards_command()
    assert [shown[key] for key in ("done", "failed", "outdated", "function", "version")] == [3, 1, 1, "shout", "v1"]
    assert shown["counters"] == {"files": 3, "bytes": 18}
    assert [(job["job_id"], job["shards"]) for job in shown["jobs"]] == [("41", 3), ("42", 1)]
    words = CliRunner().invoke(cli.main, ["shards", "out"]).output
    assert re.search(r"3 done, 1 set aside, 1 outdated\ncounters +files 3, bytes 18\n", words)
    assert re.search(r"set aside: \S+/in/b.txt: ZeroDivisionError.*\n\noutdated: \\x1b.*the input has changed", words)
    assert [CliRunner().invoke(cli.main, ["shards", name]).exit_code for name in ("in", "none")] == [2, 2]


@pytest.fixture
def stored():
    """Release 0.2.0 wrote this output, with `version=3, suffix=".out"`; only the paths in its traceback were changed.

    git keeps no times, so the inputs get theirs back here.
    """
    shutil.copytree(ROOT / "tests/data/shards-0.2.0", ".", dirs_exist_ok=True)
    for path in Path("in").rglob("*.txt"):
        os.utime(path, (1_790_000_000,) * 2)
    return functools.partial(cc.map_shards, inputs="in", output="out", version=3, suffix=".out")


def test_a_journal_of_release_0_2_0_opens_whole_and_its_shards_take_todays_fingerprint(client, stored):
    before, shown = snapshot(), shards_command()
    assert [shown[key] for key in ("done", "failed", "outdated", "counters")] == [3, 1, 0, {"files": 3, "bytes": 12}]
    assert ([one.name for one in stored(repeating(1), dry_run=True).todo], snapshot()) == (["bad.out"], before)
    result = stored(repeating(1))
    assert (result.done, result.skipped, result.counters) == (1, 3, {"files": 4, "bytes": 12})
    assert outputs() == {"a.out": "ONE", "de/a.out": "EINS", "folder.out/part.0": "PARTS", "bad.out": "bad"}
    copy_over("in")
    assert [stored(repeating(times)).done for times in (1, 2)] == [0, 4]


def test_what_a_killed_run_of_release_0_2_0_has_left_is_taken_in(client, stored):
    lines = Path("out/.shards.journal").read_text().splitlines(keepends=True)
    by_name = {json.loads(line)["name"]: line for line in lines}
    Path("out/.shards.receipts-0a1b2c3d-4").write_text('{"batch": 4}\n{"start": 0}\n' + by_name.pop("a.out"))
    cut = by_name.pop("de/a.out")[:30]
    Path("out/.shards.journal").write_text("".join(by_name.values()) + cut)
    make(".shards.lock-1", "de/.partial-0a1b2c3d-5-a.out", folder="out")
    assert (stored(repeating(1)).skipped, withdrawn()) == (2, ["EINS"])
    assert sorted(outputs()) == ["a.out", "bad.out", "de/a.out", "folder.out/part.0"]


def test_after_release_0_2_0_a_new_version_a_part_and_a_takedown_are_each_seen(client, stored):
    assert len(stored(repeating(1), version=4, dry_run=True).todo) == 4
    os.remove("in/de/a.txt")
    with pytest.raises(cc.Problem, match=r"gone: the input of de/a\.out"):
        stored(repeating(1))
    assert (stored(repeating(1), inputs="in/a*", orphans="remove").skipped, withdrawn()) == (1, ["EINS"])
    assert stored(repeating(1)).skipped == 2

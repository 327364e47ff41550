"""Which files count as code, and what the record keeps of them."""

import os
import sys

import pytest

from curator_cluster.provenance import code as reading
from curator_cluster.provenance import environments, search
from curator_cluster.provenance.code import Limit
from curator_cluster.provenance.environments import Environment
from curator_cluster.provenance.history import History
from curator_cluster.provenance.record import Record
from curator_cluster.provenance.redaction import Redactor
from support.harness import require
from support.record import commit, git, make


def capture(root, command="", limit=reading.LIMIT, folders=(".",)):
    return reading.capture(str(root), folders, command, limit)


def recorded(root, code=None):
    record = Record(root.parent / "record")
    code = code or capture(root)
    record.add_archive(entry := record.describe_code(code, Redactor({}, {})), code, Redactor({}, {}))
    return entry, record.read_code(entry), record


@pytest.fixture
def root(tmp_path):
    return make(tmp_path / "project", {"main.py": "open('named.yaml'); open('result.json'); open('in.txt')"})


@pytest.mark.parametrize(
    ("name", "content", "is_code"),
    [
        ("src/namespace/package/module.py", "", True),
        ("run.sh", "", True),
        ("bin/tool", "#!/usr/bin/env python", True),
        ("it's a ü.py", "", True),
        ("requirements-dev.txt", "", True),
        ("conf/named.yaml", "a: 1", True),
        ("in_command.toml", "", True),
        ("other.yaml", "a: 1", False),
        ("named.yaml", "run: x\nsecrets: {A: b}", False),
        ("named.yaml", '{"name": "x", "secrets": {"A": "b"}}', False),
        ("result.json", "{}", False),
        ("in.txt", "", False),
        ("raw/a.jsonl", "", False),
        ("model.bin", "", False),
        (".env", "", False),
        (".hidden/a.py", "", False),
        ("curator-jobs/x/a.py", "", False),
        ("jobs/1/logs/attempts/1/curator_cluster_preload.py", "", False),
        ("jobs/1/job.sbatch", "", False),
    ],
)
def test_a_file_is_code_or_not(root, name, content, is_code):
    make(root, {name: content})
    assert (name in capture(root, "x --config=in_command.toml").files) == is_code


@pytest.mark.parametrize("sign", ["pyvenv.cfg", "conda-meta/x", ".shards/x", "a-1.dist-info/x"])
def test_environments_and_outputs_are_not_searched(root, sign):
    make(root, {f"sub/{sign}": "", "sub/a.py": "", "sub/lib/b.py": ""})
    assert list(capture(root).files) == ["main.py"]


def test_a_packages_own_small_files_are_code_and_its_shards_are_not(root):
    make(root, {"a/__init__.py": "", "a/stop.txt": "", "a/big.json": "x" * 2**19, "b/__init__.py": ""})
    make(root, {f"b/{index}.json": "" for index in range(21)})
    code = capture(root)
    assert sorted(code.files) == ["a/__init__.py", "a/stop.txt", "b/__init__.py", "main.py"]
    assert code.left_out == {"a/big.json": "data: over 256 KiB"}


def test_code_is_found_beside_any_amount_of_data_of_which_little_is_listed(root, monkeypatch):
    make(root, {f"data/{one}/{two}/x.jsonl": "" for one in range(40) for two in range(30)})
    make(root, {f"corpus/{index}.py": "" for index in range(301)} | {"src/zoo/last.py": ""})
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    code = capture(root)
    assert list(code.files) == ["main.py", "src/zoo/last.py"] and len(listed) < 600
    assert code.left_out["corpus/"].startswith("data") and search.TOO_LARGE in code.left_out.values()
    make(root, {".gitignore": "data/"})
    assert search.TOO_LARGE not in capture(root).left_out.values()
    commit(root)
    assert search.TOO_LARGE not in capture(root).left_out.values()


def test_of_a_home_and_of_links_only_packages_count(root, monkeypatch):
    make(root.parent, {"shared/__init__.py": "", "data/a.py": ""})
    make(root, {"other_project/a.py": "", "package/__init__.py": ""})
    (root / "shared").symlink_to("../shared"), (root / "data").symlink_to("../data"), (root / "loop").symlink_to(".")
    monkeypatch.setenv("HOME", str(root))
    assert sorted(capture(root).files) == [f"{root.parent}/shared/__init__.py", "main.py", "package/__init__.py"]


def test_what_is_over_the_limit_is_named_and_the_workdir_comes_first(root):
    make(root.parent, {"library/a.py": "", "library/b.py": ""})
    make(root, {"src/own.py": "", "huge.py": "x" * 999})
    code = capture(root, limit=Limit(3, 500), folders=[".", "../library"])
    assert list(code.files) == ["main.py", "src/own.py", f"{root.parent}/library/a.py"]
    assert code.over_limit == ["huge.py", f"{root.parent}/library/b.py"]
    entry, contents, _ = recorded(root, code)
    assert entry.left_out["huge.py"] == "over the limit of 3 files or 500 B" and not entry.is_whole
    assert contents == code.files


def test_the_commit_and_the_patch_give_back_the_edits_and_no_data_or_secret(root):
    tracked = {"gone.py": "1\n", "stop.txt": "a\n", "big.jsonl": "1\n", ".env": "A=1\n", "conf.json": "{}\n"}
    head = commit(make(root, tracked | {".gitignore": "local.py\n"}))
    make(root, {"main.py": "2\n", "stop.txt": "b\n", "big.jsonl": "row\n", ".env": "A=hush\n", "new.py": ""})
    make(root, {"local.py": "hush", "secrets.py": "hush", "mine.py": "hush"})
    (root / "gone.py").unlink(), (root / "mine.py").chmod(0o600)
    index = (root / ".git/index").read_bytes()
    entry, contents, record = recorded(root)
    (repository,) = entry.repositories
    assert repository.commit == head and {"main.py", "big.jsonl", "gone.py", "new.py"} <= {*repository.uncommitted}
    assert sorted(contents) == ["conf.json", "main.py", "new.py"] and (root / ".git/index").read_bytes() == index
    assert sorted(entry.withheld) == ["local.py", "mine.py", "secrets.py"]
    everything = b"".join(path.read_bytes() for path in record.folder.iterdir())
    assert b"hush" not in everything and b"row" not in everything
    git(root, "checkout", "--quiet", "."), git(root, "apply", record.folder / repository.patch)
    assert [(root / name).read_text() for name in ("main.py", "stop.txt")] == ["2\n", "b\n"]
    assert not (root / "gone.py").exists()


def test_a_workdir_that_its_repository_ignores_is_recorded_with_the_code_above_it(root):
    commit(make(root, {".gitignore": "scratch/\n", "scratch/try.py": "", "lib/a.py": ""}))
    entry, contents, _ = recorded(root, capture(root / "scratch"))
    assert sorted(contents) == [f"{root}/lib/a.py", f"{root}/main.py", "try.py"] and not entry.withheld


def test_a_colleagues_repository_with_a_submodule_has_its_commit(root):
    require(os.getuid() == 0, "root, to give files away")
    commit(make(root / "third", {"lib.py": ""}))
    head = commit(root)
    for path in (root, *root.rglob("*")):
        os.chown(path, 65534, 65534)
    entry, contents, _ = recorded(root)
    assert (entry.commit, entry.repositories[0].uncommitted, sorted(contents)) == (
        head,
        [],
        ["main.py", "third/lib.py"],
    )
    make(root, {"mine/a.py": ""})  # a stranger's repository around my code may name programs for git to run
    assert "dubious ownership" in recorded(root, capture(root / "mine"))[0].repositories[0].trouble


def test_with_no_git_the_code_is_kept_and_the_record_says_why_it_has_no_commit(root, monkeypatch):
    commit(make(root, {".gitignore": "\ufefflocal/\r\n", "local/a.py": ""})), monkeypatch.setenv("PATH", "")
    entry, contents, _ = recorded(root)
    assert list(contents) == ["main.py"] and entry.commit is None and "git" in entry.repositories[0].trouble


@pytest.mark.parametrize(
    ("edits", "differs"),
    [
        ({}, []),
        ({"lib/a.py": "T = 1"}, []),
        ({"lib/a.py": "T = 2"}, ["lib/a.py"]),
        ({"lib/a.py": None}, ["lib/a.py"]),
        ({"named.yaml": "a: 2"}, ["named.yaml"]),
        ({"lib/a.py": "import helper", "helper.py": ""}, ["lib/a.py", "helper.py"]),
        ({"unrelated.py": "", "build/lib/main.py": "", "result.json": "1", "out/x.jsonl": ""}, []),
    ],
)
def test_the_files_that_differ(root, edits, differs):
    make(root, {"lib/a.py": "T = 1", "named.yaml": "a: 1", "result.json": ""})
    history = History()
    history.add_baseline(capture(root), [1])
    for name, content in edits.items():
        (root / name).unlink() if content is None else make(root, {name: content})
    assert history.compare(capture(root), 1, "") == history.differs == differs


def test_packages_and_editable_installs_of_the_environment_that_a_command_names(root):
    site = "venv/lib/python3.11/site-packages"
    finder = f"MAPPING: dict[str, str] = {{'b': '{root}/b/b', 'c': '{root}/c/c'}}\n"
    make(root, {"venv/pyvenv.cfg": "", "b/b/__init__.py": "", f"{site}/__editable___b_finder.py": finder})
    make(root, {f"{site}/Num_Py-1.2.dist-info/x": "", f"{site}/old-3-py3.11.egg-info": ""})
    make(root, {f"{site}/a.pth": f"# x\nimport os\n{root}/a/src\n{os.path.dirname(environments.OUR_PACKAGE)}\n"})
    found = Environment.of_command(". venv/bin/activate && python x.py", str(root), {"PATH": ""})
    assert found.packages({}) == ["num-py==1.2", "old==3"]
    assert found.code_folders({"PYTHONPATH": "p"}) == ["p", f"{root}/b/b", f"{root}/c", f"{root}/a/src"]
    assert Environment.of_command("python x.py", str(root), {"PATH": ""}).prefix == sys.prefix
    assert environments.changes(["a==1", "b==1", "c==1"], ["a==2", "c==1", "d==1"]) == "a 1 -> 2, b 1 -> not installed"

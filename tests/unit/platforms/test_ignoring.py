"""Which files are copied to SSH hosts and to Vertex AI."""

import tarfile
from pathlib import Path

import pytest

from curator_cluster import jobfile
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.platforms import shipping
from support.ignoring import DATA, FILES, make

JOB = JobDirectory(Path("/jobs/j"))


def left_out(root, name="work", **keys):
    spec = jobfile.laid_over({"run": "x"}, keys or {"workdir": root / "w"}, {})
    with shipping.packed(spec, JOB, with_package=False) as path, tarfile.open(path) as archive:
        return [file for file in FILES if f"{name}/{file}" not in archive.getnames()]


@pytest.mark.parametrize("repository", [None, "w", ".", "no git"])
@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({}, []),
        ({"w/.skyignore": "/data\n# a comment\n*.log \n.env"}, [".env", *DATA, "src/x.log", "x.log"]),
        ({"w/.skyignore": "\ufeffdata/\r\n"}, [*DATA, "src/data/keep.py"]),
        ({"w/.skyignore": "*.log", "w/src/.skyignore": "!x.log\n.hidden"}, ["src/.hidden", "x.log"]),
        ({"w/.gitignore": "/data/\n.env"}, [".env", *DATA]),
        ({"w/.gitignore": "\ufeff.env\r\n*.log\r\n", "w/src/.gitignore": "!x.log\r\n"}, [".env", "x.log"]),
        ({"w/.gitignore": "*.jsonl\n!b.jsonl"}, ["data/a.jsonl"]),
        ({"w/.gitignore": "/data\n.env", "w/.skyignore": ".env"}, [".env"]),
        ({"w/.gitignore": ".env", "w/src/.skyignore": ".hidden"}, [".env", "src/.hidden"]),
    ],
)
def test_skyignore_or_else_gitignore_stays_behind(tmp_path, monkeypatch, repository, lists, expected):
    make(tmp_path, lists, {None: [], "no git": ["w"]}.get(repository, [repository]))
    if repository == "no git":
        monkeypatch.setenv("PATH", str(tmp_path))
    assert left_out(tmp_path) == expected


@pytest.mark.parametrize(
    ("lists", "repositories", "tracked", "expected"),
    [
        ({".gitignore": "w/.env"}, ["."], [], [".env"]),
        ({".gitignore": "/w\n.env"}, ["."], [], [".env"]),  # the workdir was asked for, though git ignores all of it
        ({".gitignore": ".env"}, [], [], []),  # that file belongs to no repository
        ({"w/.git/info/exclude": ".env"}, ["w"], [], [".env"]),
        ({"home/.config/git/ignore": ".env"}, ["w"], [], [".env"]),
        ({"w/.gitignore": "*.jsonl"}, ["w"], ["data/b.jsonl"], ["data/a.jsonl"]),
        ({"w/.gitignore": "*.log", "w/src/.gitignore": ".hidden"}, ["w", "w/src"], [], ["src/.hidden", "x.log"]),
    ],
)
def test_in_a_repository_git_is_the_judge(tmp_path, monkeypatch, lists, repositories, tracked, expected):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home/.config"))
    make(tmp_path, lists, repositories, tracked)
    assert left_out(tmp_path) == expected


def test_a_mount_keeps_the_data_that_the_repository_around_it_ignores(tmp_path):
    make(tmp_path, {".gitignore": "*.jsonl", "w/.gitignore": ".env"}, ["."])
    assert left_out(tmp_path, "0", file_mounts={"/in": tmp_path / "w"}) == [".env"]


def test_a_list_that_cannot_be_read_copies_nothing(tmp_path):
    make(tmp_path, {"w/.gitignore": ".env\nbuild\\\n"})
    with pytest.raises(BadInput, match=r"\.gitignore: .*Write patterns as git takes them"):
        left_out(tmp_path)

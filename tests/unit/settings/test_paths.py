"""Variables in the paths of settings."""

import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from curator_cluster.settings import PATHS, paths, resolve
from support.harness import ROOT

ENVIRON = {"A": "/a b", "A_B": "$A", "EMPTY": ""}


@pytest.mark.parametrize(
    ("typed", "expanded"),
    [
        ("$A/x", "/a b/x"),
        ("${A}_B/$A_B", "/a b_B/$A"),
        ("$$A/5$/$1/$(id)/`id`", "$A/5$/$1/$(id)/`id`"),
        ("$B/x", r"\$B is not set"),
        ("$EMPTY/x", r"\$EMPTY is not set"),
        ("${A:-/tmp}", "write a variable as"),
        ("${A", "write a variable as"),
    ],
)
def test_the_rule(typed, expanded):
    if expanded.startswith(("\\", "write")):
        with pytest.raises(ValueError, match=expanded):
            paths.expand(typed, ENVIRON)
    else:
        assert paths.expand(typed, ENVIRON) == expanded


typed_paths = st.lists(st.sampled_from([*"$${}/ *&\\(", "A", "B", "_B", "EMPTY", "$A", "${A}"]), max_size=7).map(
    "".join
)


def attempt(typed):
    try:
        return paths.expand(typed, ENVIRON)
    except ValueError:
        return None


@given(typed_paths)
def test_a_literal_path_stays_and_filling_in_early_changes_nothing(typed):
    assert paths.expand(paths.literal(typed), {}) == typed
    assert attempt(paths.fill_in(typed, {"A": ENVIRON["A"], "A_B": ENVIRON["A_B"]})) == attempt(typed)


@settings(max_examples=150)
@given(typed_paths)
@example("${A")
@example("${{A}")
def test_the_batch_script_reads_a_path_as_the_nodes_do(typed):
    script = '. "$0"; expand "$1"'
    words = ["bash", "-c", script, ROOT / "curator_cluster/slurm/curator-cluster-lib.sh", typed]
    done = subprocess.run(words, env={**ENVIRON, "PATH": "/usr/bin:/bin"}, capture_output=True, text=True)
    assert (None if done.returncode else done.stdout) == attempt(typed)


@pytest.mark.parametrize("name", [*PATHS, "preload"])
def test_every_path_is_expanded_or_refused(name):
    flags = {name: "$A/$OWN.py", "env": '{"OWN": "own"}'}
    assert getattr(resolve(flags, {}).expanded(ENVIRON), name) in ("/a b/own.py", ("/a b/own.py",))
    lacking = resolve(flags, {}).expanded({})
    assert "$A is not set" in lacking.errors[0]
    assert "$" not in str(getattr(lacking, name))


def test_a_stages_paths_are_expanded_with_its_own_variables():
    stage = resolve({}, {}).expanded(ENVIRON).changed({"script_path": "$A/$OWN.py", "env": '{"OWN": "own"}'})
    assert stage.script_path == "/a b/own.py"

"""Real Pythons and shells under a pin, after the live folder has changed."""

import dataclasses
import shutil

import pytest

from curator_cluster.provenance import shell_scripts
from curator_cluster.provenance.pinning import Role
from support.pinning import COMMANDS, NEED_LIVE_FILES, Project
from support.record import make


@pytest.mark.parametrize("command", [*COMMANDS, *NEED_LIVE_FILES])
def test_every_way_to_run_code_gets_the_snapshots_and_leaves_the_live_bytecode_right(tmp_path, command):
    project = Project(tmp_path)
    assert project.run(command) == "old old"
    project.edit()
    assert project.run(command) == "old old"
    assert project.run(command, role=None) == "newer newer"
    assert project.run(command) == "old old"


@pytest.mark.parametrize("command", COMMANDS)
def test_also_when_the_live_files_are_gone(tmp_path, command):
    project = Project(tmp_path)
    shutil.rmtree(project.root), project.root.mkdir()
    assert project.run(command) == "old old"


def test_a_script_keeps_its_path_its_arguments_its_exit_code_and_its_lines(tmp_path):
    script = (
        "import sys\nprint(__file__, sys.argv, sys.path[0], sys.flags.optimize, file=sys.stderr)\nraise OSError('old')"
    )
    project = Project(tmp_path, {"sub/a.py": script, "b.sh": 'echo "$0" "$2" $LINENO >&2\n(exit 3)\necho old'})
    before = project.run("python -O sub/a.py -x", code=1).splitlines()
    project.edit()
    after = project.run("python -O sub/a.py -x", code=1).splitlines()
    assert after == before
    assert project.run("bash -e b.sh a 'b  c'", code=3) == f"{project.root}/b.sh b  c 1"


def test_a_module_that_is_new_is_no_part_of_a_snapshot_unless_the_job_has_written_it(tmp_path):
    project = Project(tmp_path)
    make(project.root, {"added.py": "", "value/__init__.py": "T = 'shadow'", "cloned/tool.py": ""})
    assert "added.py is newer than the job's snapshot" in project.run("python -c 'import added'", code=1)
    assert project.run("python -c 'import cloned.tool, value; print(value.T)'") == "old"
    write = "for name in ('made.py', 'value.py', 'conf.yaml'): open(name, 'w').write('T = 5')"
    for role in (Role.SERVER, Role.COMMAND):
        project.pin.file.with_suffix(".written").write_text(""), project.run(f'python -c "{write}"', role)
        read = "import made, value; print(made.T, value.T, open('conf.yaml').read())"
        assert project.run(f'python -c "{read}"') == "5 old T = 5"


@pytest.mark.parametrize(
    ("role", "before", "program", "seen"),
    [
        (Role.SERVER, "edit", "", "old"),
        (Role.COMMAND, "edit", "", "old"),
        (Role.FOLLOWER, "edit", "", "newer"),
        (Role.FOLLOWER, "", "os.system('sed -i s/old/newer/ value.py')", "old"),
        (Role.SERVER, "edit", "import importlib, value; importlib.reload(value)", "newer"),
        (Role.FOLLOWER, "", "open('value.py', 'w').write('T = 5')", "5"),
        (Role.COMMAND, "", "open('x', 'w').write('T = 5'); os.rename('x', 'value.py')", "5"),
        (Role.COMMAND, "", "import value; open('value.py', 'w').write('T = 5'); del sys.modules['value']", "old"),
    ],
)
def test_with_no_snapshot_a_script_takes_earlier_edits_and_its_own(tmp_path, role, before, program, seen):
    project = Project(tmp_path, is_snapshot=False)
    if before:
        project.edit()
    assert project.run(f'python -c "import os, sys\n{program}\nimport value; print(value.T)"', role) == seen


def test_the_sites_own_sitecustomize_still_runs_and_another_slurm_job_is_left_alone(tmp_path):
    project = Project(tmp_path)
    make(tmp_path, {"site/sitecustomize.py": "print('site')"}), project.edit()
    assert project.run("python main.py", PYTHONPATH=str(tmp_path / "site")) == "site\nold old"
    assert project.run("python main.py", CURATOR_CLUSTER_STEP="1.0", SLURM_JOB_ID="2") == "newer newer"


@pytest.mark.parametrize(
    "command",
    [
        "chmod +x run.sh; cp run.sh ./run.sh.old; echo run.sh ./run.sh",
        "# bash run.sh",
        "S=./run.sh",
        "python - <<E\nsource = 'run.sh'\ndict(PYTHONPATH=1)\nE",
        "bash other-run.sh",
    ],
)
def test_text_that_calls_no_script_stays_as_it_is(tmp_path, command):
    assert shell_scripts.pinned(command, {"/p/run.sh": b""}, tmp_path) == command


def test_a_script_of_the_same_name_elsewhere_is_not_replaced(tmp_path):
    project = Project(tmp_path)
    make(tmp_path, {"run.sh": "echo elsewhere"})
    assert project.run("bash ../run.sh") == "elsewhere"


@pytest.mark.parametrize(
    ("command", "is_written"),
    [
        ("tune > a.yaml && x", True),
        ('tune | tee "$D/a.yaml"', True),
        ("sed -i s/a/b/ a.yaml\nx", True),
        ("cp base.yaml a.yaml", True),
        ("cp a.yaml out/", False),
        ("x --config a.yaml > log", False),
        ("x > data.yaml", False),
    ],
)
def test_a_configuration_that_the_command_writes(command, is_written):
    assert shell_scripts.writes(command, "a.yaml") == is_written


def test_a_python_that_cannot_read_the_snapshot_runs_nothing(tmp_path):
    project = Project(tmp_path)
    project.pin = dataclasses.replace(project.pin, file=tmp_path / "gone/snapshot.json")
    assert "cannot read the job's snapshot" in project.run("python main.py", code=125)

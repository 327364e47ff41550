"""The hook for pinned code uses private parts of Python."""

import os

import pytest

from support import environments
from support.pinning import COMMANDS, NEED_LIVE_FILES, Project


@pytest.mark.parametrize("version", ["3.10", "3.15"])
def test_the_oldest_and_the_newest_python_take_the_snapshot(tmp_path, version):
    project = Project(tmp_path)
    project.edit()
    path = f"{environments.python(version).parent}:{os.defpath}"
    for command in (*COMMANDS, *NEED_LIVE_FILES):
        assert project.run(command, PATH=path) == "old old", command

import importlib
import sys

import pytest

from curator_cluster.engines.dask import user_modules


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_modules_that_came_after_our_imports_are_looked_at(tmp_path, monkeypatch, is_ours):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr(user_modules, "_last_of_our_imports", "")
    (file := tmp_path / "deleted_later.py").touch()
    steps = [lambda: importlib.import_module("deleted_later"), lambda: user_modules.add_import_paths([])]
    for step in steps if is_ours else reversed(steps):
        step()
    file.unlink()
    user_modules.forget_outdated([str(tmp_path)])
    assert bool(sys.modules.pop("deleted_later", None)) == is_ours

"""The first thing that runs in a Vertex AI container. It is sent as text, so it holds no dollar sign."""

from __future__ import annotations

import base64
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from typing import TypedDict


class BootSpec(TypedDict):
    """What to run. It comes in CURATOR_CLUSTER_PACKED, as JSON in base64."""

    name: str
    variables: dict[str, str]  # those that Vertex AI would change or refuse
    archive: str | None
    secrets_file: str | None  # further variables, as JSON
    needs: dict[str, str]  # modules, each with the package that brings it
    activated: list[str] | None  # what stands for our Python, where there is an `activate`
    mounts: list[tuple[str, str, bool]]  # the target, the source, and whether to copy it


def main() -> None:
    spec: BootSpec = json.loads(base64.b64decode(os.environ.pop("CURATOR_CLUSTER_PACKED")))
    os.environ.update(spec["variables"])
    if spec["secrets_file"]:
        try:
            with open(spec["secrets_file"]) as file:
                os.environ.update(json.load(file))
        except OSError as error:
            hint = "The job has ended already, or its service account may not read vertex.staging."
            sys.exit(f"curator-cluster: cannot read {error.filename} ({error.strerror}). {hint}")
    home = os.path.join(tempfile.gettempdir(), spec["name"])
    program = ["-m", "curator_cluster"]
    if spec["archive"]:
        with tarfile.open(spec["archive"]) as archive:
            archive.extraction_filter = lambda member, _: member
            archive.extractall(home)
        program = [os.path.join(home, "curator_cluster.zip")]
        if os.path.isdir(os.path.join(home, "work")):
            os.chdir(os.path.join(home, "work"))
        missing = [name for module, name in spec["needs"].items() if not importlib.util.find_spec(module)]
        if missing and subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *missing]):
            sys.exit("curator-cluster: the image lacks " + " ".join(missing) + ", and pip could not add them.")
    elif not spec["activated"] and not importlib.util.find_spec("curator_cluster"):
        sys.exit("curator-cluster: the image lacks curator-cluster. Install it there, or set vertex.staging.")
    for target, source, copy in spec["mounts"]:
        target, source = os.path.abspath(os.path.expanduser(target)), os.path.join(home, source)
        try:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if copy and os.path.isdir(source):
                shutil.copytree(source, target, dirs_exist_ok=True)
            elif copy:
                shutil.copy(source, target)
            elif os.path.realpath(target) != os.path.realpath(source):
                if os.path.isdir(target):
                    os.rmdir(target)
                os.symlink(source, target)
        except OSError as error:
            if copy or os.path.realpath(target) != os.path.realpath(source):
                sys.exit(f"curator-cluster: cannot make {target} ({error.strerror}). Use {source} in its place.")
    python = spec["activated"] or [sys.executable]
    os.execvp(python[0], [*python, *program, "run"])


if __name__ == "__main__":
    main()

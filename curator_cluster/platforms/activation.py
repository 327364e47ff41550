"""Runs a job file's `activate` before our entrypoint, on every platform."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from curator_cluster import programs
from curator_cluster.errors import BadInput
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import base, shipping
from curator_cluster.settings import LONGEST_VALUE
from curator_cluster.settings.variables import ACTIVATE, ACTIVATED, PYTHON

# The entrypoint starts even if the text fails or exits, so that the job gets a marker with the cause.
# The text travels in a variable, because it holds `envs`, which no argument list may show.
WRAPPER = f"""\
_entrypoint=("$@"); set --
_start() {{
  export {ACTIVATED}=$?; trap - EXIT
  [ ${ACTIVATED} = 0 ] || echo "curator-cluster: activate exited with code ${ACTIVATED} on $HOSTNAME" >&2
  unset {ACTIVATE}; exec "${{_entrypoint[@]}}" <&9 9<&-
}}
trap 'trap - EXIT; exit 143' TERM INT; trap _start EXIT; exec 9<&0
_workdir=${{CURATOR_CLUSTER_WORKDIR:-.}}
cd "${{_workdir//\\$\\$/\\$}}" 2>/dev/null; eval "${ACTIVATE}" </dev/null; _start"""
PROBE = f"""\
import importlib.metadata, importlib.util, json, os, platform, sys
if int(os.environ.get("{ACTIVATED}", 0)):
    sys.exit(1)
if sys.version_info < (3, 10):
    sys.exit("it is Python %s, and 3.10 or later is needed" % platform.python_version())
engines = [name for name in ("dask", "ray") if any(importlib.metadata.distributions(name=name))]
versions = " and ".join(name.title() + " " + importlib.metadata.version(name) for name in engines)
has = " with " + versions if versions else ""
missing = [module for module in sys.argv[1:] if not importlib.util.find_spec(module)]
print("\\n" + json.dumps(["Python %s%s (%s)" % (platform.python_version(), has, sys.executable), missing]))"""


def wrapper(spec: JobFile) -> list[str]:
    """The words that go before the entrypoint's."""
    return ["bash", "--norc", "-c", WRAPPER, "activate"] if spec.activate else []


def variables(spec: JobFile, python: str | None = None, *, sees_our_python: bool = False) -> dict[str, str]:
    """`python` is the one that the file names. Where `activate` brings no other, the submitter's may serve."""
    result = {PYTHON: python} if python else {}
    if spec.activate:
        lines = base.exports(spec.envs)
        if sees_our_python:
            lines.append(f'export PATH={shlex.quote(os.path.dirname(sys.executable))}:"$PATH"')
        result[ACTIVATE] = "\n".join([*lines, spec.activate])
        if len(result[ACTIVATE].encode()) > LONGEST_VALUE:
            raise BadInput(f"{spec.path}: activate and envs are over the limit of {LONGEST_VALUE} bytes: use a file.")
    return result


def try_python(spec: JobFile, python: str, environ: Mapping[str, str]) -> str:
    """For `doctor`: run the nodes' Python here, after `activate`, and say what it has."""
    needs = shipping.needs(spec)
    argv = [*wrapper(spec), python, "-c", PROBE, *needs]
    folder = spec.workdir or Path.cwd()
    if not spec.activate and not shutil.which(folder / python if os.sep in python else python):
        raise BadInput(f"there is no Python {python} here: correct the path, unless only the nodes have it.")
    done = programs.call(argv, 300, env=environ, cwd=folder)
    if done.returncode:
        raise BadInput(f"the job's Python ({python}) does not start here:", done.stderr)
    description, missing = json.loads(done.stdout.splitlines()[-1])
    if missing:
        packages = shlex.join(needs[module] for module in missing)
        raise BadInput(f"{description} lacks packages: run its `python -m pip install {packages}`.")
    return str(description)

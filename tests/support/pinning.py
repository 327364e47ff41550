"""A project under a pin, and the ways in which a command may run its code."""

import os
import subprocess
import sys

from curator_cluster.provenance import code as reading
from curator_cluster.provenance import shell_scripts
from curator_cluster.provenance.pinning import Pin, PinnedCode, Role
from support.record import make

TREE = {
    "main.py": "#!/usr/bin/env python\nimport sys, value\nif __name__ == '__main__': print('old', value.T)",
    "value.py": "T = 'old'\ndef f():\n    return 'old'",
    "package/__init__.py": "",
    "package/__main__.py": "from . import part; print('old', part.T)",
    "package/part.py": "T = 'old'",
    "src/namespace/deep.py": "T = 'old'",
    "spawn.py": "import multiprocessing as m\ndef f(): print('old', 'old')\n"
    "if __name__ == '__main__': p = m.get_context('spawn').Process(target=f); p.start(); p.join()",
    "conf.yaml": "old old",
    "run.sh": "#!/bin/bash\necho -n 'old '\npython -c 'import value; print(value.T)'",
    "sub/posix.sh": '#!/bin/sh\ncd "$(dirname "$0")"; . ./lib.sh; echo old $LIB',
    "sub/lib.sh": "LIB=old",
    "sub/outer.sh": 'HERE=$(dirname "${BASH_SOURCE[0]}")\n[[ ${BASH_SOURCE[0]} == "$0" ]] && bash "$HERE/../run.sh"',
}


class Project:
    def __init__(self, folder, tree=TREE, *, is_snapshot=True):
        self.root = make(folder / "it's a project", tree)
        code = reading.capture(str(self.root), ["."], "conf.yaml")
        self.pin = Pin(folder / "pin/code.json", str(self.root))
        pinned = PinnedCode(code.files, code.stamps, is_snapshot)
        pinned.write(self.pin.file)
        self.scripts = {code.path_of(name): one for name, one in shell_scripts.among(code.files).items()}

    def edit(self):
        for path in (path for path in self.root.rglob("*") if path.suffix in (".py", ".sh", ".yaml")):
            path.write_text(path.read_text().replace("old", "newer"))

    def run(self, command, role=Role.COMMAND, code=0, **variables):
        environ = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}", **variables}
        environ = self.pin.applied(environ, role) if role else environ
        command = shell_scripts.pinned(command, self.scripts, self.pin.file.parent) if role else command
        done = subprocess.run(["bash", "-c", command], cwd=self.root, env=environ, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return (done.stderr if code else done.stdout).strip()


COMMANDS = [
    "python main.py",
    "python -u -X dev -- main.py a b",
    "python -m main",
    "python -m package",
    "python spawn.py",
    "PYTHONPATH=src python -c 'from namespace import deep; print(deep.T, deep.T)'",
    "export PYTHONPATH=$PWD/src; env python -c 'import namespace.deep as d; print(d.T, d.T)'",
    "python -c \"import runpy; runpy.run_path('main.py', run_name='__main__')\"",
    "python -c \"import subprocess; subprocess.run(['python', 'main.py'])\"",
    "python -c \"import pathlib; print(pathlib.Path('conf.yaml').read_text())\"",
    "bash run.sh",
    "true && X=1 ./run.sh",
    'source "$PWD/run.sh"',
    "if timeout 60 bash -eu -o pipefail run.sh; then :; fi",
]
NEED_LIVE_FILES = [
    "./main.py",
    "python -c 'import inspect, value; print(value.T, eval(inspect.getsource(value.f).split()[-1]))'",
    "sub/posix.sh",
    "cd sub && sh posix.sh",
    "bash sub/outer.sh",
]

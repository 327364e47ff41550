"""Makes a command run a snapshot's shell scripts. A shell has no hook for that, so each call is led to a copy.

A copy takes the live script's path for its own, so that `dirname "$0"` still leads to the user's folder.
"""

from __future__ import annotations

import os
import re
import shlex
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from curator_cluster.provenance import search
from curator_cluster.settings.variables import CODE_HOOK

SHEBANG = re.compile(rb"#!.*\b(ba|da)?sh\b")
WORD = re.compile(r"""(?:"(?:[^"\n$]|\$(?!\()|\$\([^()\n]*\))*"|\$\([^()\n]*\)|[^\s;&|<>()"'`])+""")
AFTER_A_SHELL = re.compile(r"(?<![\w.-])(?:bash|dash|sh|source|\.)(?:[ \t]+(?:[-+][abd-z]+|pipefail))*[ \t]+\Z")
AS_A_COMMAND = re.compile(
    r"(?:^|[;&|({!]|\b(?:if|then|else|do|while|until)[ \t])[ \t]*"
    r"(?:(?:\w+=\S*|exec|env|time|nice|nohup|timeout[ \t]+\S+)[ \t]+)*\Z"
)
SETS_PYTHON_PATH = re.compile(r"""((?:^|[\s;&|])[("]?PYTHONPATH=)""")
OWN_PATH = re.compile(r"(?<=[${])BASH_SOURCE\b(?!\[[^0])")
DROPS_THE_HOOK = re.compile(r"\bpython[\d.]*(?: +-\w+)* +-[a-zA-Z]*[IES]\b|\benv +-i?(?= )|\bunset +PYTHONPATH\b")
CHOOSER = """\
#!/bin/sh
# Prints the path of the snapshot's copy of a script; or, if there is none, the path that it was given.
copy=${0%/*}$(CDPATH= cd -- "$(dirname -- "$1")" 2>/dev/null && pwd -P)/${1##*/}
if [ -f "$copy" ]; then printf %s "$copy"; else printf %s "$1"; fi
"""
# bash 5 lets a script set $0. Any other shell is started again with that name.
PRELUDE = (
    '{variable}={live}; [ "$0" != {copy} ] || BASH_ARGV0={live}; '
    '[ "$0" != {copy} ] || exec "${{BASH:-sh}}" ${{-:+"-$-"}} -c {sourcing} {live} "$@"; '
)


def among(contents: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: one for name, one in contents.items() if name.endswith(search.SHELL) or SHEBANG.match(one)}


def reached(commands: Iterable[str], scripts: Mapping[str, bytes]) -> list[str]:
    """The scripts that the commands call in a way that we can follow, and those that these call."""
    names, found, texts = set(map(os.path.basename, scripts)), [], list(commands)
    for words in texts:
        called = {_file_name(word) for line in words.split("\n") for word in _calls(line, names)}
        for path in (path for path in scripts if os.path.basename(path) in called and path not in found):
            found.append(path)
            texts.append(os.fsdecode(scripts[path]))
    return found


def writes(script: str, file_name: str) -> bool:
    """Whether shell text seems to write a file of this name."""
    writing = r">|\b(?:tee|cp|mv|ln|sed +-i|yq +-i)\b[^\n;&|]* "
    return file_name in script and bool(
        re.search(rf"""(?:{writing}) *\S*?\b{re.escape(file_name)}["']? *(?:$|[\n;&|)<>])""", script)
    )


def pinned(command: str, scripts: Mapping[str, bytes], parent: Path) -> str:
    """The command to run in its place. The copies go into a new private folder in `parent`."""
    needed, chooser = reached([command], scripts), ""
    names = set(map(os.path.basename, needed))
    if needed:
        parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=".scripts-", dir=parent)
        Path(chooser := f"{folder}/.choose").write_text(CHOOSER)
    for number, path in enumerate(needed):
        copy, variable = Path(folder + path), f"_pinned_script_{number}"
        body = OWN_PATH.sub(variable, _redirected(os.fsdecode(scripts[path]), names, chooser))
        shebang, rest = (body + "\n").split("\n", 1) if body.startswith("#!") else ("", body)
        quoted = {"live": path, "copy": str(copy), "sourcing": f". {shlex.quote(str(copy))}"}
        prelude = PRELUDE.format(variable=variable, **{key: shlex.quote(one) for key, one in quoted.items()})
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(os.fsencode(shebang + "\n" * bool(shebang) + prelude + rest))  # each line keeps its number
        copy.chmod(0o700)
    return _redirected(command, names, chooser)


def _file_name(word: re.Match[str]) -> str:
    return os.path.basename(word[0].replace('"', ""))


def _calls(line: str, names: Collection[str]) -> list[re.Match[str]]:
    def is_call(word: re.Match[str]) -> bool:
        before = line[: word.start()][-200:]
        is_assignment = re.match(r"\w+=", word[0]) or (line[word.end() :].startswith(")") and "(" not in before)
        is_run = "/" in word[0] and not is_assignment and AS_A_COMMAND.search(before)
        return bool(is_run or AFTER_A_SHELL.search(before))

    words = [] if line.lstrip().startswith("#") else WORD.finditer(line)
    return [word for word in words if _file_name(word) in names and is_call(word)]


def _redirected(script: str, names: Collection[str], chooser: str) -> str:
    """It also keeps our hook on a PYTHONPATH that the script sets anew."""
    lines = []
    for line in script.split("\n"):
        for word in reversed(_calls(line, names)):
            line = f'{line[: word.start()]}"$(sh {shlex.quote(chooser)} {word[0]})"{line[word.end() :]}'
        lines.append(SETS_PYTHON_PATH.sub(rf"\1${{{CODE_HOOK}}}:", line))
    return "\n".join(lines)

"""`ssh.options`: a mapping, a list, or text as it is typed after `ssh`."""

from __future__ import annotations

import re

from curator_cluster.jobfile.document import Item
from curator_cluster.settings import values

WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
BARE_COMMAND = re.compile(r"""\w*command[ =]+[^"' =]""", re.IGNORECASE)  # such as ProxyCommand, which has flags itself


def of(given: Item) -> list[str]:
    """The options, each as it follows one -o."""
    if isinstance(given.value, dict):
        return [f"{name}={item.text()}" for name, item in given.value.items()]
    return [one for item in given.items() for line in item.text().splitlines() for one in item.parse(_split, line)]


def _split(line: str) -> list[str]:
    options = [""]
    for word in WORD.findall(line):
        if not word.startswith("-") or BARE_COMMAND.match(options[-1]):
            options[-1] = f"{options[-1]} {word}".lstrip()
        elif word.startswith("-o"):
            options.append(word[2:])
        else:
            raise ValueError(f"{word} is no -o option. Use ssh.key, ssh.port, ssh.jump, or -o NAME=VALUE")
    # ssh hands a command to a shell, which must not get the quotes that were meant for the user's own.
    return [re.sub(r"""(?i)^(\w*command=)(["'])([^"']*)\2$""", r"\1\3", values.clean(one)) for one in options if one]

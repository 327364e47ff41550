"""Variables in paths, as in `$LOCAL/$USER`. The shell library reads them by the same rule."""

from __future__ import annotations

import re
from collections.abc import Mapping

VARIABLE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<name>[A-Za-z_]\w*)|\{(?P<braced>[^}]*\}?))", re.ASCII)


def expand(path: str, environ: Mapping[str, str]) -> str:
    """Raises ValueError for a variable with no value, which would otherwise lead to some other folder."""

    def value(found: re.Match[str]) -> str:
        if found["dollar"]:
            return "$"
        if not (name := _name(found)):
            raise ValueError("write a variable as $NAME or ${NAME}, and a dollar sign as $$")
        if not environ.get(name):
            raise ValueError(f"${name} is not set: set it, or write $$ for a dollar sign")
        return environ[name]

    return VARIABLE.sub(value, path)


def fill_in(path: str, environ: Mapping[str, str]) -> str:
    """Replaces the variables that `environ` has. The rest stay, for a later `expand`."""
    return VARIABLE.sub(lambda found: literal(environ.get(_name(found), "")) or found[0], path)


def has_variables(path: str) -> bool:
    return any(not found["dollar"] for found in VARIABLE.finditer(path))


def literal(path: object) -> str:
    """What `expand` turns back into this very path."""
    return str(path).replace("$", "$$")


def _name(found: re.Match[str]) -> str:
    braced = re.fullmatch(r"([A-Za-z_]\w*)\}", found["braced"] or "", re.ASCII)
    return braced[1] if braced else found["name"] or ""

"""The fingerprint of a function: a digest of each function, class, value and variable that it reaches.

walk.py         follows the function through the user's own code, as it is in memory
bytecode.py     what one function does and names, with no line numbers
values.py       any value as text that is the same in every process
sources.py      the user's modules as files, for those that are imported only inside a function
named_files.py  which files the code reads by name; calls.py gives it the code's calls
variables.py    which environment variables count, and which values are secret
"""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import importlib.metadata
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType

from curator_cluster.shards.fingerprint import sources, variables
from curator_cluster.shards.fingerprint.walk import Walk, without_partials
from curator_cluster.shards.record import NOTHING, Part
from curator_cluster.shards.worker.user_code import Source

_parsing = threading.Lock()  # in Python 3.11, `ast.parse` can fail while another thread is in it


@dataclass(frozen=True)
class Fingerprint:
    name: str
    parts: dict[str, Part]
    not_compared: list[str]
    libraries: dict[str, str]  # with their versions, which do not count
    # What the workers need to run this very code:
    modules: dict[str, ModuleType]  # the user's, whose objects it holds
    bindings: list[tuple[str, str, object]]  # each global that it reaches, as module, name and value
    sources: dict[str, Source]
    variables: dict[str, str | None]

    @property
    def sources_not_imported(self) -> dict[str, Source]:
        packages = {name.partition(".")[0] for name in self.modules}
        return {name: source for name, source in self.sources.items() if name.partition(".")[0] not in packages}


def take(function: Callable[..., object], output: str, secrets: Mapping[str, str] = NOTHING) -> Fingerprint:
    """`secrets` do not count, wherever the function holds them."""
    context = contextvars.copy_context()
    context.run(variables.of_storage.set, secrets)
    return context.run(_take, function, output)


def _take(function: Callable[..., object], output: str) -> Fingerprint:
    with _parsing:
        walk = Walk(function)
        sent = sources.with_their_imports([*walk.modules, *walk.imported_inside], walk.read_source)
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "x"
    projects = [os.path.dirname(output), os.getcwd(), os.path.dirname(os.path.abspath(script))]
    parts = {key: Part(piece.label, _digests(piece.text, projects), piece.shown) for key, piece in walk.pieces.items()}
    return Fingerprint(
        name=_name_of(function),
        parts=parts,
        not_compared=sorted(walk.not_compared),
        libraries=_versions(walk.libraries),
        modules=walk.modules,
        bindings=[(module, name, value) for (module, name), value in walk.bindings.items()],
        sources=sent,
        variables=walk.variables,
    )


def _digests(words: str, projects: Iterable[str]) -> list[str]:
    """A project that moves changes the paths that its code holds. Any of these folders may be the one that has."""
    words = variables.without_credentials(words)
    forms = [words]
    for folder in projects:
        form = words.replace(f"'{folder}/", "'<project>/").replace(f"'{folder}'", "'<project>'")
        forms.append(variables.without_job(form))
    digests = {form: hashlib.sha256(form.encode(errors="surrogatepass")).hexdigest()[:20] for form in set(forms)}
    return [digests[form] for form in (forms if len(digests) > 1 else forms[:1])]


def _name_of(function: object) -> str:
    function = without_partials(function)
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))[:60] or "shards"


def _versions(libraries: Iterable[str]) -> dict[str, str]:
    versions = {}
    for name in sorted(set(libraries) - sys.stdlib_module_names):
        versions[name] = str(getattr(sys.modules.get(name), "__dict__", {}).get("__version__", ""))
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
            versions[name] = versions[name] or importlib.metadata.version(name)
    return versions

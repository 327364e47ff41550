"""Keeps secrets out of what a job writes down, which colleagues may read and which gets pasted into tickets."""

from __future__ import annotations

import functools
import json
import os
import re
import urllib.parse
from collections.abc import Mapping

from curator_cluster import text

SECRET_ENV = "CURATOR_CLUSTER_SECRET_ENV"  # a job file's `secrets` as JSON, on their way to the nodes
SECRET_NAMES = "CURATOR_CLUSTER_SECRET_NAMES"  # from there on: which of a process's variables they are
SECRET_NAME = re.compile(r"token(?!i[sz]er)|secret|passw|credential|auth(?!or(?!i[sz]))|(^|_|api)key($|_)", re.I)
# Narrower: MAX_TOKENS, EOS_TOKEN and TEXT_KEY are settings, which a fingerprint must count and a record must show.
CREDENTIAL = re.compile(
    r"(.*_)?((?<!EOS_)(?<!BOS_)(?<!PAD_)(?<!SEP_)(?<!UNK_)(?<!CLS_)(?<!MASK_)(?<!PER_)(?<!END_)(?<!START_)(?<!STOP_)"
    r"(?<!MAX_)(?<!MIN_)TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS|SECRET|PRIVATE|ACCOUNT)_?KEY(_ID)?)",
    re.IGNORECASE,
)
API_TOKEN = re.compile(r"(.*_)?(hf|api|auth|access|session|bearer)_token")
URL_SECRETS = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=\?)\S*=\S*")
URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
HIDDEN = "..."
# Shorter values stand in other text by chance, where a mask would spoil that text and give the value away.
SHORTEST_DECLARED, SHORTEST_GUESSED = 4, 8


def is_credential_name(name: str) -> bool:
    """In a pipeline's own code, a lowercase `token` is more often a piece of text."""
    is_text = name.islower() and name.endswith("token") and not API_TOKEN.fullmatch(name)
    return bool(CREDENTIAL.fullmatch(name)) and not is_text


class Mask:
    """Replaces the values of `secrets`, and of variables that are named like one, by `<NAME>`."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        packed = json.loads(environ.get(SECRET_ENV) or "{}")
        declared = [*environ.get(SECRET_NAMES, "").split(), *packed]
        names: dict[str, str] = {}
        for name, value in (*packed.items(), *environ.items()):
            if name in declared:
                names |= dict.fromkeys(_spellings(value, SHORTEST_DECLARED), name)
            elif SECRET_NAME.search(name) and name not in (SECRET_ENV, SECRET_NAMES) and not value.startswith("/"):
                names |= dict.fromkeys(_spellings(value, SHORTEST_GUESSED), name)
        self.has_declared = bool(declared)
        self.replacements = {secret: f"<{names[secret]}>" for secret in sorted(names, key=len, reverse=True)}

    def apply(self, words: str) -> str:
        for secret, replacement in self.replacements.items():
            words = words.replace(secret, replacement)
        return words


@functools.cache
def own() -> Mask:
    """The mask for this process's variables."""
    return Mask(os.environ)


def short(words: str, most: int) -> str:
    """Like `text.short`, with no secret and no URL's login or query. It masks first, while each secret is whole."""
    words = own().apply(words)
    if "://" in words:
        words = URL_SECRETS.sub(HIDDEN, text.short(words, 100 * most))
    return text.short(words, most)


class StreamMask:
    """Masks bytes that come in pieces. An end that may be the start of a secret waits for the next piece."""

    def __init__(self, mask: Mask) -> None:
        self._replacements = {os.fsencode(secret): os.fsencode(name) for secret, name in mask.replacements.items()}
        self._held = b""

    def feed(self, piece: bytes) -> bytes:
        data = self._held + piece
        undecided = min((_start_of_unfinished(secret, data) for secret in self._replacements), default=len(data))
        # Nor may the cut fall inside a whole secret.
        across = (data.find(one, max(0, undecided - len(one) + 1)) for one in self._replacements)
        cut = min([undecided, *(start for start in across if start >= 0)])
        self._held = data[cut:]
        return self._masked(data[:cut])

    def finish(self) -> bytes:
        rest, self._held = self._held, b""
        return self._masked(rest)

    def _masked(self, data: bytes) -> bytes:
        for secret, replacement in self._replacements.items():
            data = data.replace(secret, replacement)
        return data


def _start_of_unfinished(secret: bytes, data: bytes) -> int:
    start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[:1], start + 1)
    return len(data) if start < 0 else start


def _spellings(value: str, shortest: int) -> set[str]:
    """A secret as it shows in a message, a `repr`, JSON or a URL. Dask logs the `repr` of an exception's `repr`."""
    lines = [line for line in map(str.strip, value.splitlines()) if len(line) >= SHORTEST_GUESSED]
    parts = {part for part in (value.strip(), *lines, *URL_PASSWORD.findall(value)) if len(part) >= shortest}
    found = set(parts)
    for part in parts:
        raw = os.fsencode(part)
        found |= {json.dumps(part)[1:-1], repr(raw)[2:-1], urllib.parse.quote(raw), urllib.parse.quote_plus(raw)}
    for _ in range(2):
        # `repr` escapes an apostrophe only in a text that has both kinds of quotes.
        found |= {escaped for one in found for escaped in (repr(one)[1:-1], repr(one + '"')[1:-2])}
    return found

"""Masks secrets in the texts of a record: those that the job was told of, and whatever looks like one.

Each becomes `<masked:NAME>`, so that `submit --again` can ask for it and put it back.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping

from curator_cluster import masking

PLACEHOLDER = re.compile(r"<masked:(\w+)>")
# Tokens whose issuer gives them a shape of their own, by a text that each has, which is quick to look for.
SHAPES = {
    "hf_": ("HF_TOKEN", r"hf_[A-Za-z0-9]{20,}"),
    "gh": ("GITHUB_TOKEN", r"gh[pousr]_[A-Za-z0-9]{20,}"),
    "github_pat_": ("GITHUB_TOKEN", r"github_pat_\w{20,}"),
    "glpat-": ("GITLAB_TOKEN", r"glpat-[\w-]{16,}"),
    "sk-": ("API_KEY", r"sk-(?<![\w-]...)(?=[\w-]{0,200}[\dA-Z])[\w-]{20,}"),
    "nvapi-": ("NVIDIA_API_KEY", r"nvapi-[\w-]{20,}"),
    "xox": ("SLACK_TOKEN", r"xox[abeprs]-[\w-]{10,}"),
    "hooks.slack.com": ("SLACK_WEBHOOK", r"hooks\.slack\.com/services/[\w/]+"),
    "AKIA": ("AWS_ACCESS_KEY_ID", r"AKIA[A-Z0-9]{16}"),
    "ASIA": ("AWS_ACCESS_KEY_ID", r"ASIA[A-Z0-9]{16}"),
    "AIza": ("GOOGLE_API_KEY", r"AIza[\w-]{30,}"),
    "ya29.": ("GOOGLE_TOKEN", r"ya29\.[\w.-]{20,}"),
    "eyJ": ("TOKEN", r"eyJ(?<!\w...)[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}"),
    "PRIVATE KEY": ("PRIVATE_KEY", r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.{0,8000}?)-----END [A-Z ]*KEY-----"),
    "AccountKey=": ("AZURE_ACCOUNT_KEY", r"AccountKey=([\w+/=%]{12,})"),
    "sig=": ("SIGNATURE", r"[?&;]sig=([\w+/=%]{12,})"),
    "Signature=": ("SIGNATURE", r"[?&-]Signature=([\w+/=%~-]{12,})"),
    "Security-Token=": ("AWS_SESSION_TOKEN", r"Security-Token=([\w+/=%]{12,})"),
    "Bearer ": ("TOKEN", r"Bearer ([\w.~+/=-]{12,})"),
    "Basic ": ("TOKEN", r"Basic (?<=: Basic )([\w+/=]{8,})"),
    "curl": ("PASSWORD", r"""curl .{0,200}?(?:-u|--user)[ =]["']?[^\s:]+:([^\s"'$]{4,})"""),
    "://": ("PASSWORD", r"""://(?:[^/:@\s"']*:|(?=[\w-]{16,}@))([^/\s"'${}]{1,200})@"""),
}
# Then a name that holds one of these words, and its value: `name = "value"`, `name: value`, `--name value`.
KEYWORDS = ("token", "secret", "pass", "pwd", "credential", "key", "auth", "sig")
AFTER_KEYWORD = (
    r"""[\w-]{0,30}(?P<between>["']?\]?(?:: *str)?[ \t]*[:=][ \t]*|["'], *(?:default *= *)?(?=["'])|[ \t]+)"""
    r"""(?:(?P<quote>["'])(?P<quoted>[^\n]{1,4000}?)(?P=quote)|(?P<bare>[^\s"'&;|]{1,4000}))"""
)
NAME_BACKWARDS = re.compile(r"[\w-]*")
PASSWORD_NAME = re.compile(r"(.*_)?(pass|pwd|passphrase)|.*(password|passwd|secret|apikey)", re.IGNORECASE)
WEAK_NAME = re.compile(r"(.*_)?(token|key|auth|authorization|sig|signature)|.*(secret|passw|credential).*", re.I)
NOT_A_SECRET = re.compile(r"[$/~{<\[].*|\./.*|--.*|true|false|none|null|.*<masked:.*", re.IGNORECASE | re.DOTALL)
NAME_OF_A_DIGEST = re.compile(r"sha|hash|commit|rev|digest|version|checksum|seed|id$", re.IGNORECASE)


def looks_random(value: str, shortest: int = 16) -> bool:
    """Words joined by `_` or `-` do not, nor does a name with a number at its end."""
    runs = re.findall(r"[A-Za-z0-9]{10,}", value) if re.fullmatch(r"[\w.+/=~-]+", value) else []
    return len(value) >= shortest and any(len(re.findall(r"\d[A-Za-z]|[A-Za-z]\d", run)) > 2 for run in runs)


def is_secret(name: str, value: str, *, is_variable: bool = False) -> bool:
    """In code, `token` and `key` mostly mean a piece of text and a column. There the value must look random too."""
    name = name.strip("-").replace("-", "_")
    if name.upper() in ("PWD", "OLDPWD") or len(value) < masking.SHORTEST_DECLARED or NOT_A_SECRET.fullmatch(value):
        return False
    if masking.is_credential_name(name.upper() if is_variable else name) or PASSWORD_NAME.fullmatch(name):
        return not (value.isupper() and masking.is_credential_name(value))  # the name of the variable that has it
    if WEAK_NAME.fullmatch(name):
        return looks_random(value)
    is_opaque = is_variable and value.isalnum() and not NAME_OF_A_DIGEST.search(name)
    return is_opaque and looks_random(value, shortest=24)


class Redactor:
    def __init__(self, environ: Mapping[str, str], secrets: Mapping[str, str], envs: Collection[str] = ()) -> None:
        """`envs` names the job's own variables. Of the others, only those count that are named like a secret."""
        declared = {**json.loads(environ.get(masking.SECRET_ENV) or "{}"), **secrets}
        declared |= {name: environ[name] for name in environ.get(masking.SECRET_NAMES, "").split() if name in environ}
        guessed = {name: value for name, value in environ.items() if name in envs or masking.SECRET_NAME.search(name)}
        self._names: dict[str, str] = {}  # by the secret
        self._declared = set(declared.values())
        for name, value in declared.items():
            self.add(name, value)
        for name, value in guessed.items():
            if name not in (masking.SECRET_ENV, masking.SECRET_NAMES) and is_secret(name, value, is_variable=True):
                self.add(name, value)

    def add(self, name: str, secret: str) -> str:
        """Returns its placeholder. Two secrets never share one."""
        name = first = re.sub(r"\W", "_", name.strip("-"), flags=re.ASCII).upper() if not name.isidentifier() else name
        count = 1
        while secret not in self._names and name in self._names.values():
            count += 1
            name = f"{first}_{count}"
        return f"<masked:{self._names.setdefault(secret, name)}>"

    def of_value(self, name: str, value: str, *, is_variable: bool) -> str:
        """The value of a key or a variable."""
        is_token = any(end - start == len(value) for start, end, _ in _shaped(value))
        if (
            is_token
            or is_secret(name, value, is_variable=is_variable)
            or (len(value) >= masking.SHORTEST_DECLARED and value in self._declared)
        ):
            return self.add(name, value)
        return self.of_text(value)

    def of_text(self, words: str, *, has_bare_values: bool = True) -> str:
        """With no `has_bare_values`, as in Python, a value that has no quotes is an expression."""
        shortest = masking.SHORTEST_DECLARED if has_bare_values else masking.SHORTEST_GUESSED
        for secret in sorted(self._names, key=len, reverse=True):
            if len(secret) >= (shortest if secret in self._declared else masking.SHORTEST_GUESSED) and secret in words:
                words = _outside_placeholders(words, secret, self.add("", secret))
        places = [*_shaped(words), *_named(words, has_bare_values)]
        pieces, done = [], 0
        for start, end, name in sorted(places, key=lambda place: (place[0], -place[1])):
            if start >= done and "<masked:" not in words[max(0, start - len("<masked:")) : end]:
                pieces += [words[done:start], self.add(name, words[start:end])]
                done = end
        return "".join([*pieces, words[done:]])

    def of_file(self, name: str, content: bytes) -> bytes:
        words = content.decode(errors="surrogateescape")
        return self.of_text(words, has_bare_values=not name.endswith(".py")).encode(errors="surrogateescape")


def _outside_placeholders(words: str, secret: str, placeholder: str) -> str:
    return re.sub(f"(<masked:\\w+>)|{re.escape(secret)}", lambda found: found[1] or placeholder, words)


def _shaped(words: str) -> list[tuple[int, int, str]]:
    present = (shape for sign, shape in SHAPES.items() if sign in words)
    return [(*one.span(one.lastindex or 0), name) for name, pattern in present for one in re.finditer(pattern, words)]


def _named(words: str, has_bare_values: bool) -> list[tuple[int, int, str]]:
    places = []
    lowered = words.encode("ascii", "replace").lower().decode()  # with every character in its place
    for found in (
        one for word in KEYWORDS if word in lowered for one in re.finditer(f"{word}(?={AFTER_KEYWORD})", lowered)
    ):
        start, end = found.span("quoted" if found["quote"] else "bare")
        before = NAME_BACKWARDS.match(words[max(0, found.start() - 60) : found.start()][::-1])
        name = (before[0][::-1] if before else "") + words[found.start() : found.start("between")]
        is_flag, is_in_url = name.startswith("--"), words.endswith(("?", "&"), 0, found.start("between") - len(name))
        is_assigned = is_flag or found["between"].strip()
        is_value = found["quote"] or has_bare_values or is_flag or is_in_url
        if is_assigned and is_value and is_secret(name.upper() if is_flag else name, words[start:end]):
            places.append((start, end, name.upper()))
    return places


def fill_in(words: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), words)


def values_in(masked: str, whole: str) -> dict[str, str] | None:
    """What the placeholders stand for, if `masked` was made from a text like `whole`. Else None."""
    first, *rest = PLACEHOLDER.split(masked)
    if not whole.startswith(first):
        return None
    values, position = {}, len(first)
    for index, (name, after) in enumerate(zip(rest[::2], rest[1::2], strict=True), 1):
        is_last = 2 * index == len(rest)
        end = len(whole) - len(after) if is_last else whole.find(after, position + 1)
        value = whole[position:end]
        if end <= position or not whole.startswith(after, end) or ("\n" in value and not value.startswith("-----")):
            return None
        values[name], position = value, end + len(after)
    return values if position == len(whole) else None

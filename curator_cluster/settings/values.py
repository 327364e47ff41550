"""Parsers for values as people type them. Each raises ValueError with what is allowed."""

from __future__ import annotations

import ipaddress
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeVar

from curator_cluster import text
from curator_cluster.errors import BadInput

T = TypeVar("T")
NUMBER = r"(\d{1,20}(?:\.\d{0,20})?(?:e\+?\d{1,2})?|\.\d{1,20})"
QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")
LARGEST_SIZE = 2**50
LONGEST_TIME = 366 * 86400
MAX_RANKS = 100_000
SECONDS = {
    name: seconds
    for names, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for name in names.split()
}


def argument(name: str, value: object, parser: Callable[[str], T]) -> T:
    """Parse a flag's or a function's argument. This one raises `BadInput`."""
    try:
        return parser(str(value))
    except ValueError as allowed:
        raise BadInput(f"{name}={value!r:.80} is not valid: {allowed}.") from None


@dataclass(frozen=True)
class Size:
    """Bytes, or a share of a whole that only the node knows."""

    bytes: int = 0
    share: float = 0

    def of(self, whole: int) -> int:
        return self.bytes or int(self.share * whole)

    def __str__(self) -> str:
        return f"{self.share * 100:g}%" if self.share else text.size(self.bytes)


@dataclass(frozen=True)
class Ports:
    low: int
    high: int

    @property
    def all(self) -> range:
        return range(self.low, self.high + 1)

    def __str__(self) -> str:
        return f"{self.low}-{self.high}"


def clean(value: str) -> str:
    """Drop what editors and shells leave around a value: space, CR, BOM and pairs of quotes."""
    value = value.replace("\ufeff", "").strip()
    while len(value) > 1 and value[0] + value[-1] in QUOTES and value[0] not in value[1:-1]:
        value = value[1:-1].strip()
    return value


def script(value: str) -> str:
    """Shell text, with the line ends that a shell takes."""
    return value.lstrip("\ufeff").replace("\r\n", "\n").rstrip("\r")


def boolean(value: str) -> bool:
    word = clean(value).lower()
    if word in ("1", "true", "on", "yes", "y"):
        return True
    if word in ("0", "false", "off", "no", "n"):
        return False
    raise ValueError("use true or false (or on, off, yes, no, 1, 0)")


def choice(*allowed: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        word = clean(value).lower().replace("_", "-").removesuffix("://")
        if word not in allowed:
            raise ValueError(f"use one of {', '.join(allowed)}")
        return word

    return parse


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(value: str) -> int:
        found = re.fullmatch(r"\+?(\d{1,20})(?:\.0)?", clean(value), re.ASCII)
        if not found or not least <= int(found[1]) <= most:
            raise ValueError(f"use a whole number from {least} to {most}")
        return int(found[1])

    return parse


def or_auto(parse: Callable[[str], object], *others: str) -> Callable[[str], object]:
    """Read `auto`, and its other spellings, as "not set"."""
    return lambda value: None if clean(value).lower() in ("auto", *others) else parse(value)


def or_off(parse: Callable[[str], object], off: object) -> Callable[[str], object]:
    return lambda value: off if re.fullmatch(r"0+ ?s?|off|no|none|never|false", clean(value).lower()) else parse(value)


def log_level(value: str) -> str:
    word = clean(value).lower()
    others = {"warn": "warning", "fatal": "critical"}
    return choice("debug", "info", "warning", "error", "critical")(others.get(word, word))


def log_limit(value: str) -> int:
    """In bytes, and 0 for none."""
    limit = or_off(size, Size())(value)
    if not isinstance(limit, Size) or limit.share or 0 < limit.bytes < 2_000_000:
        raise ValueError("use a size of at least 2MB, or off")
    return limit.bytes


def resources(value: str) -> dict[str, float]:
    """Resources as `dask worker --resources` takes them: separated by commas or spaces."""
    amounts: dict[str, float] = {}
    for pair in filter(None, map(clean, re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", clean(value))))):
        name, _, amount = map(clean, pair.partition("="))
        if not name or not name.isprintable() or not re.fullmatch(NUMBER, amount.lower(), re.ASCII):
            raise ValueError("use NAME=AMOUNT with a plain number, as in MODEL=1,MEMORY=8e9")
        if amounts.setdefault(name, float(amount)) != float(amount):
            raise ValueError(f"{name[:50]} is given twice, so keep one")
    return amounts


def size(value: str) -> Size:
    """Units are Dask's: GB and G are 10^9 bytes, GiB and Gi are 2^30."""
    word = clean(value).lower()
    found = re.fullmatch(NUMBER + r"\s*(%|b|[kmgtp]i?b?)?", word, re.ASCII | re.DOTALL)
    if not found:
        comma = "a comma is ambiguous, so " if "," in word else ""
        raise ValueError(f"{comma}use a size such as 72GiB, a fraction such as 0.9 or a percentage")
    number, unit = Decimal(found[1]), found[2] or ""
    if unit == "%" or (not unit and number <= 1 and "." in found[1]):
        share = float(number / 100 if unit else number)
        if share > 1:
            raise ValueError("a percentage is at most 100%")
        return Size(share=share)
    count = int(number * (1024 if "i" in unit else 1000) ** "bkmgtp".index(unit[:1]))
    if not unit and 0 < number < 2**20:
        other = f"{found[1]}%" if number <= 100 else f"{found[1]}MiB"
        raise ValueError(f"a number with no unit is ambiguous, so write {found[1]}GiB or {other}")
    if number and not 2**20 <= count <= LARGEST_SIZE:
        raise ValueError(f"use 0, or a size from 1 MiB to {text.size(LARGEST_SIZE)}")
    return Size(bytes=count)


def seconds(least: float) -> Callable[[str], float]:
    def parse(value: str) -> float:
        word = clean(value).lower()
        if found := re.fullmatch(r"(\d{1,5}):([0-5]\d):([0-5]\d)", word, re.ASCII):
            total = float(int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3]))
        elif (found := re.fullmatch(NUMBER + r"\s*([a-z]*)", word, re.ASCII)) and (
            unit := SECONDS.get(found[2] or "s")
        ):
            total = float(found[1]) * unit
        else:
            raise ValueError("use seconds, or a time such as 90s, 15m, 2h or 1:30:00")
        if not least <= total <= LONGEST_TIME:
            raise ValueError(f"use a time from {least:g} s to 366 days")
        return total

    return parse


def names(value: str) -> tuple[str, ...]:
    """A list: one item a line if there are several lines, else separated by commas."""
    items = value.splitlines() if "\n" in value else clean(value).split(",")
    return tuple(item for item in map(clean, items) if item)


def ports(value: str) -> Ports:
    found = re.fullmatch(r"(\d{1,5})\s*(?:[-:\u2013]|\.\.)\s*(\d{1,5})", clean(value), re.ASCII)
    if not found or not 1 <= int(found[1]) < int(found[2]) <= 65535:
        raise ValueError("use a range from low to high within 1 to 65535, such as 20000-20999")
    return Ports(int(found[1]), int(found[2]))


def interfaces(value: str) -> str:
    """Names, patterns and subnets in order of preference, joined by commas."""
    choices = [clean(choice) for choice in re.split(r"[\s,;]+", clean(value)) if clean(choice)]
    if not choices:
        raise ValueError("use names such as ib0,eth0, a pattern such as ib*, or a subnet such as 10.1.0.0/16")
    for choice in choices:
        if "/" in choice:
            try:
                ipaddress.ip_network(choice, strict=False)
            except ValueError:
                raise ValueError(f"{choice[:50]} is not a subnet such as 10.1.0.0/16") from None
    return ",".join(choices)


def variables(value: str) -> dict[str, str]:
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict) or not all(isinstance(v, str) for v in parsed.values()):
        raise ValueError('use a JSON object of strings, such as {"LANGUAGE_ID": "en"}')
    for name, content in parsed.items():
        if not is_variable_name(name) or "\0" in content:
            raise ValueError(f"{name!r} cannot be an environment variable")
    return parsed


def is_utf8(value: str) -> bool:
    """Python keeps other bytes of an argument, a variable or a path as surrogates."""
    return not re.search("[\ud800-\udfff]", value)


def is_variable_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII))


def rank_map(value: str) -> tuple[int, ...] | int:
    """A list of ranks, or one number: the seed of a shuffle."""
    word = clean(value).lower()
    if found := re.fullmatch(r"(?:seed\s*[:= ]\s*)?(\d{1,18})", word, re.ASCII):
        return int(found[1])
    items = word.strip("[]()").replace(",", " ").split()
    if not 0 < len(items) <= MAX_RANKS or not all(re.fullmatch(r"\d{1,9}", i, re.ASCII) for i in items):
        raise ValueError(f"use a list of at most {MAX_RANKS} ranks, such as 0,2,1,3, or a seed such as 7")
    return tuple(map(int, items))

"""Reads YAML or JSON as people save it, into a tree that remembers lines and keeps scalars as typed.

Scalars stay text: YAML would make `4:00:00` a number and `no` a boolean.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import yaml

from curator_cluster import text
from curator_cluster.errors import BadInput, suggestion
from curator_cluster.user_files import LARGEST_FILE

T = TypeVar("T")
DEEPEST = 20
MAX_VALUES = 50_000  # with aliases expanded
MAX_PATH_CHARACTERS = 2**24  # each value keeps the keys that lead to it
PASTED_SPACE = re.compile(r"^ *[\w-]+:\u00a0.*(\s+[\w-]+:?)?\s*\Z", re.MULTILINE)  # YAML fails at the next key
YAML_TAG = "tag:yaml.org,2002:"
FEATURE_KEYS = ("constraint", "prefer")  # in their values, Slurm gives brackets a meaning


@dataclass(frozen=True)
class Item:
    file: str
    line: int  # 0 if it comes from no file
    path: str  # such as resources.cpus
    value: str | list[Item] | dict[str, Item] | None
    tag: str = "str"

    def error(self, message: str) -> BadInput:
        key = "" if self.line or self.path in message else f"{self.path}: "
        return BadInput(f"{self.where}{key}{message}")

    def lacks_value(self, variable: str) -> BadInput:
        return self.error(f'{variable} has no value: export it, pass --env {variable}=VALUE, or write "" for empty.')

    def twice(self, first: Item) -> BadInput:
        where = f"on line {first.line}" if first.line else f"as {first.path}"
        return self.error(f"{self.path} is given twice, first {where}: keep one.")

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}: " if self.line else f"{self.file}: "

    def holding(self, typed: str, tag: str) -> Item:
        """An item at this line, with one value."""
        try:  # JSON writes an emoji as two halves, which YAML leaves apart
            value = typed.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            value = "\0"
        if "\0" in value:
            raise self.error(f"{self.path} holds a character that cannot be passed to a program.")
        return replace(self, value=None if tag == "null" else value, tag=tag)

    def text(self) -> str:
        if isinstance(self.value, dict | list):
            raise self.error(f"{self.path} takes one value, not a list or a mapping. Put text in quotes.")
        return self.value or ""

    def parse(self, parser: Callable[[str], T], raw: str | None = None) -> T:
        raw = self.text() if raw is None else raw
        try:
            return parser(raw)
        except ValueError as allowed:
            raise self.error(f"{self.path}: {raw.strip()[:80]!r} is not valid: {allowed}.") from None

    def items(self) -> list[Item]:
        """A single value counts as a list of one."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    def mapping(self) -> dict[str, Item]:
        if self.value is not None and not isinstance(self.value, dict):
            wanted = "hold `key: value` lines, with a space after each colon" if self.line else "be a mapping"
            raise self.error(f"{self.path or 'the file'} must {wanted}.")
        return self.value or {}

    def section(self, known: Collection[str]) -> dict[str, Item]:
        """A mapping with fixed keys, in any letter case and with - or _. Empty values are left out."""
        spellings = {bare(key): key for key in known}
        found: dict[str, Item] = {}
        for key, item in self.mapping().items():
            if bare(key) not in spellings:
                raise item.error(f"unknown key {item.path}: {suggestion(key, known)}")
            if (name := spellings[bare(key)]) in found:
                raise item.twice(found[name])
            found[name] = item
        return {name: item for name, item in found.items() if item.value not in (None, "")}

    def plain(self) -> Any:
        """The value as YAML means it, for the parts that another program reads."""
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if self.value and self.tag in ("int", "float", "bool") and ":" not in self.value:
            with contextlib.suppress(ValueError, yaml.YAMLError):
                return yaml.safe_load(self.value)
        return self.value


def bare(key: str) -> str:
    return key.strip().lower().replace("-", "").replace("_", "")


class _Loader(yaml.SafeLoader):
    def scan_to_next_token(self) -> None:
        """YAML allows tabs inside braces, and JSON files have them. PyYAML does not know that."""
        super().scan_to_next_token()
        while self.flow_level and self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()


def load(content: str, file: str) -> Item:
    try:
        documents = [node for node in yaml.compose_all(content, _Loader) if node.tag != YAML_TAG + "null"]
    except RecursionError:
        raise BadInput(f"{file} is nested deeper than the limit of {DEEPEST} levels.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise _syntax_error(error, content, file) from None
    if not documents:
        raise BadInput(f"{file} is empty: a job file needs at least `run: COMMAND`.")
    root, *others = (_Walk(file).item(node, "", node.start_mark.line + 1, 0) for node in documents[:3])
    if others and isinstance(root.value, dict) and {*map(bare, root.value)} in ({"name"}, {"name", "execution"}):
        name, (root, *others) = root.section(["name", "execution"]).get("name"), others  # SkyPilot's heading
        if name and "name" not in map(bare, root.mapping()):
            root = replace(root, value={"name": name, **root.mapping()})
    if others:
        raise others[0].error("a second document. A file holds one job: for several commands in order, use `stages`.")
    return root


def _syntax_error(error: Exception, content: str, file: str) -> BadInput:
    mark = getattr(error, "problem_mark", None)
    index = mark.index if mark else getattr(error, "position", 0)
    line = content[:index].count("\n") + 1
    problem = getattr(error, "problem", None) or getattr(error, "reason", error)
    typed = content.split("\n")[line - 1]
    if "\t" in content[index : index + 1] or typed.lstrip(" ").startswith("\t"):
        problem = "a tab. YAML takes only spaces outside text: replace it"
    elif pasted := PASTED_SPACE.search(content, max(0, index - 500), index):
        line = content[: pasted.start()].count("\n") + 1
        problem = "a non-breaking space after the colon, as pasted from a page: retype it"
    elif "mapping values" in str(problem):
        problem = f"{problem}. Check the indentation, and put text that holds `: ` in quotes"
    elif (opened := getattr(error, "context_mark", None)) and opened.line + 1 != line:
        problem = f"{problem}, {getattr(error, 'context', '')} that starts on line {opened.line + 1}"
    return BadInput(f"{file}, line {line}: {problem}.")


def _is_expression_in_brackets(node: yaml.SequenceNode) -> bool:
    """Whether this is like `[rack1|rack2]` with no quotes, which YAML takes for a list of one."""
    if not node.flow_style or len(node.value) != 1:
        return False
    (only,) = node.value
    return isinstance(only, yaml.ScalarNode) and not only.style and bool(set(only.value) & set("|&*"))


class _Walk:
    def __init__(self, file: str) -> None:
        self.file, self.values, self.characters, self.path_characters = file, 0, 0, 0

    def item(self, node: yaml.Node, path: str, line: int, depth: int) -> Item:
        here = Item(self.file, line, path, None)
        self.values += 1
        if isinstance(node, yaml.ScalarNode):
            self.characters += len(node.value)
        self.path_characters += len(path)
        if self.path_characters > MAX_PATH_CHARACTERS:
            short = replace(here, path=text.short(path, 60))
            raise short.error(f"{short.path} is too long a key to hold so many values: shorten it.")
        if depth > DEEPEST:
            raise here.error(f"this is nested deeper than the limit of {DEEPEST} levels.")
        if self.values > MAX_VALUES or self.characters > 4 * LARGEST_FILE:
            limit = f"{MAX_VALUES} values or {text.size(4 * LARGEST_FILE)}"
            raise here.error(f"with its aliases expanded, the file is over the limit of {limit}.")
        if not node.tag.startswith(YAML_TAG) or "python/" in node.tag:
            raise here.error(f"{path} starts with `!`, which YAML takes for a tag: put the text in quotes.")
        if isinstance(node, yaml.MappingNode):
            return Item(self.file, line, path, self._mapping(node, here, depth))
        if isinstance(node, yaml.SequenceNode):
            if bare(path.rpartition(".")[2]) in FEATURE_KEYS and _is_expression_in_brackets(node):
                return Item(self.file, line, path, f"[{node.value[0].value}]")
            return Item(
                self.file, line, path, [self.item(n, path, n.start_mark.line + 1, depth + 1) for n in node.value]
            )
        return here.holding(node.value, node.tag.removeprefix(YAML_TAG))

    def _mapping(self, node: yaml.MappingNode, here: Item, depth: int) -> dict[str, Item]:
        merged: dict[str, Item] = {}
        own: dict[str, Item] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            name = self.item(key, here.path, line, depth + 1).text()
            if key.tag == YAML_TAG + "merge":
                for source in self.item(value, here.path, line, depth + 1).items():
                    merged = {**source.mapping(), **merged}
                continue
            item = self.item(value, f"{here.path}.{name}".lstrip("."), line, depth + 1)
            if name.startswith("\u00a0"):
                raise item.error("indented with non-breaking spaces, as pasted from a page: retype them.")
            if name in own:
                raise item.twice(own[name])
            own[name] = item
        return {**merged, **own}

"""Gives a Python the job's pinned code in place of what the live folder holds now.

sitecustomize.py imports this, in any Python of the user's from 3.8 on. So it imports nothing of ours. Every file keeps
its live path, so `__file__` and relative paths lead where they always do. Only the text comes from the pin.
"""

from __future__ import annotations

import _io
import builtins
import io
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False  # to import `typing` would slow every start
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import IO, Any

RUN_MAIN = f"__import__('{__name__}').run_main()"
CLUSTER_FAILED = 125
OPEN, OPEN_CODE, PATH_STATS = io.open, io.open_code, SourceFileLoader.path_stats


def _real(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _read_live(path: str) -> bytes | None:
    try:
        with OPEN(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def _stamp(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_ctime_ns]


class Pin:
    """Also the finder for modules whose live files are gone."""

    def __init__(self, file: str, workdir: str, role: str) -> None:
        self.file, self.workdir, self.role = file, workdir, role
        self.written = os.path.splitext(file)[0] + ".written"  # lists the files that the job itself has written
        self.is_loaded = self.is_snapshot = False
        self.has_connected = False  # to the cluster, whose workers hold this version too
        self._texts = ""  # the file that has them all
        self._files: dict[str, list[int]] = {}  # by real path: the start there, the size and a checksum
        self._names: set[str] = set()  # of those files and of their folders, to pass over all others quickly
        self._folders: set[str] = set()
        self._stamp: list[int] | None = None

    def load(self, *, only_if_current: bool = False) -> list[str]:
        """Returns the files in which this version differs from the last. Rank 0 may not have written one yet."""
        import json

        folder, name = os.path.split(self.file)
        try:
            if name not in os.listdir(folder):  # NFS would remember a failed lookup
                return []
            with OPEN(self.file, "rb") as file:
                status = os.fstat(file.fileno())
                if (stamp := [status.st_ino, status.st_mtime_ns]) == self._stamp:
                    return []
                content = json.load(file)
        except OSError:
            return []
        paths = {name: os.path.join(self.workdir, name) for name in content["files"]}
        if only_if_current and any(_stamp(paths[name]) != was for name, was in content["stamps"].items()):
            return []
        before, self.is_loaded, self._stamp, self.is_snapshot = self._files, True, stamp, content["is_snapshot"]
        self._files = {paths[name]: place for name, place in content["files"].items()}
        self._texts = os.path.join(folder, content["texts"])
        self._folders = {os.path.dirname(path) for path in self._files if path.endswith(".py")}
        self._names = {*map(os.path.basename, self._files), *(one for path in self._folders for one in path.split("/"))}
        return [path for path, place in before.items() if self._files.get(path, [])[1:] != place[1:]]

    def content(self, path: object) -> bytes | None:
        """None for a file that is read live."""
        if not isinstance(path, str) or os.path.basename(path) not in self._names:
            return None
        real = _real(path)
        if real not in self._files or self._is_written(real):
            return None
        start, size, _ = self._files[real]
        with OPEN(self._texts, "rb") as file:
            file.seek(start)
            return file.read(size)

    def differing(self, path: object) -> bytes | None:
        content = self.content(path)
        return None if content is None or content == _read_live(str(path)) else content

    def _is_written(self, real: str) -> bool:
        return os.fsencode(real) in (_read_live(self.written) or b"").split(b"\0")

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self.note_write(arguments[0])
        elif event == "os.rename":
            self.note_write(arguments[1])

    def note_write(self, target: Any) -> None:
        """A file that the job generates is meant to be read as it is then. But code that has run must stay as it is."""
        path = "" if isinstance(target, int) else os.fsdecode(target)
        if not (path.endswith(".py") or os.path.basename(path) in self._names):
            return
        real = _real(path)
        if self.is_snapshot:  # a new module, or a configuration
            is_generated = os.path.dirname(real) in self._folders and real not in self._files
            is_generated = is_generated if path.endswith(".py") else real in self._files
        else:
            imported = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
            is_generated = real in self._files and real not in {_real(one) for one in imported if isinstance(one, str)}
        if is_generated and self.role == "follower" and not self.has_connected:
            self.is_loaded, self._files, self._stamp = False, {}, None  # so the job pins the live folder for its script
        elif is_generated and self.role != "follower" and os.access(self.written, os.W_OK):
            with OPEN(self.written, "ab") as file:
                file.write(os.fsencode(real) + b"\0")

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        stem = name.rpartition(".")[2]
        if target and not self.is_snapshot:  # `importlib.reload` asks for the edit
            self._files.pop(_real(getattr(target, "__file__", None) or ""), None)
        if stem not in self._names and f"{stem}.py" not in self._names:
            return None
        folders = [os.path.abspath(one) for one in (sys.path if path is None else path) if isinstance(one, str)]
        for index, folder in enumerate(folders):
            for file in (f"{folder}/{stem}/__init__.py", f"{folder}/{stem}.py"):
                if self.content(file) is not None:
                    live = PathFinder.find_spec(name, folders[: index + 1])
                    return live if live and live.origin and not self.is_new(live.origin) else _spec(name, file)
        gone = [f"{one}/{stem}" for one in folders if self.has_code_below(f"{one}/{stem}")]
        if gone and not PathFinder.find_spec(name, folders):  # a package with no __init__.py
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = gone
            return spec
        return None

    def has_code_below(self, folder: str) -> bool:
        """For a folder that is gone."""
        prefix = "" if os.path.isdir(folder) else os.path.realpath(folder) + "/"
        return bool(prefix) and any(f"{one}/".startswith(prefix) for one in self._folders)

    def is_new(self, path: str) -> bool:
        """Whether a module has appeared beside a snapshot's since, and is so no part of the job."""
        if not self.is_snapshot or not path.endswith(".py") or "-packages/" in path:
            return False
        real = _real(path)
        folder, name = os.path.split(real)
        replaces_module = name == "__init__.py" and f"{folder}.py" in self._files
        return real not in self._files and (folder in self._folders or replaces_module) and not self._is_written(real)


def _spec(name: str, file: str) -> ModuleSpec:
    spec = ModuleSpec(name, SourceFileLoader(name, file), origin=file)
    spec.has_location = True
    if file.endswith("/__init__.py"):
        spec.submodule_search_locations = [os.path.dirname(file)]
    return spec


class _Text(io.BytesIO):
    def __init__(self, content: bytes, name: object) -> None:
        super().__init__(content)
        self.name = name


def _open_code(path: str) -> IO[bytes]:
    content = pin.content(path)
    return OPEN_CODE(path) if content is None else _Text(content, path)


def _path_stats(loader: SourceFileLoader, path: str) -> Any:
    """An OSError makes Python neither read nor write the bytecode in __pycache__, which is the live text's."""
    if pin.is_new(path):
        reason = f"{path} is newer than the job's snapshot: submit the job again, or leave out `snapshot`."
        raise ModuleNotFoundError(reason, name=loader.name)
    stats = PATH_STATS(loader, path)
    if pin.differing(path) is not None:
        raise OSError
    return stats


class _Open:
    """Stands for `open`. It is an object, because a function would become a method where a class holds it."""

    __module__, __name__, __qualname__ = "io", "open", "open"

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **keys: Any) -> Any:
        path = os.fspath(file) if isinstance(file, os.PathLike) else file
        if pin.role == "server" and pin.is_snapshot and not set(mode) <= set("rtb"):
            pin.note_write(path)
        content = pin.differing(path) if mode in ("r", "rt", "rb") else None
        if content is None:
            return OPEN(file, mode, *arguments, **keys)
        keys.update(dict(zip(("buffering", "encoding", "errors", "newline"), arguments)))  # noqa: B905 (Python 3.9)
        raw = _Text(content, path)
        return (
            raw
            if mode == "rb"
            else io.TextIOWrapper(raw, keys.get("encoding"), keys.get("errors"), keys.get("newline"))
        )

    def __reduce__(self) -> str:
        return "open"


def run_main() -> None:
    """Runs a script as `python script.py` would. Python itself reads that one file past all hooks."""
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(compile(pin.content(path) or b"", path, "exec", dont_inherit=True), namespace)


def _print_exception(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """Python's own hook can show only lines that are on disk."""
    import traceback

    is_through_us = trace and trace.tb_next and trace.tb_next.tb_frame.f_code is run_main.__code__
    trace = trace.tb_next.tb_next if is_through_us else trace
    traceback.print_exception(kind, error.with_traceback(trace), trace)


def install() -> None:
    import tokenize

    if pin in sys.meta_path:  # this folder is on the path twice
        return
    pin.load(only_if_current=pin.role == "follower")
    if os.path.basename(pin.file).startswith("snapshot") and not pin.is_loaded:
        print(f"curator-cluster: cannot read the job's snapshot, {pin.file}.", file=sys.stderr, flush=True)
        os._exit(CLUSTER_FAILED)
    if sys.argv[0] not in ("", "-", "-c", "-m") and pin.differing(sys.argv[0]) is not None:
        options = getattr(sys, "orig_argv", [])[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *(one for one in options if one != "--"), "-c", RUN_MAIN, *sys.argv])
    sys.meta_path.insert(sys.meta_path.index(PathFinder), pin)
    _io.open_code = io.open_code = _open_code
    SourceFileLoader.path_stats = _path_stats  # type: ignore[method-assign, assignment]
    tokenize._builtin_open = _Open()  # type: ignore[attr-defined]  # for tracebacks, and for `inspect.getsource`
    # A snapshot has configuration files too, and Ray packs the modules of a `working_dir` for its workers.
    if pin.is_snapshot or (pin.role == "command" and "RAY_ADDRESS" in os.environ):
        builtins.open = io.open = _Open()
    if pin.is_snapshot:
        sys.excepthook = _print_exception
    if pin.role == "server":  # where an audit hook would slow every task
        vars(__import__("shutil"))["open"] = _Open()  # Dask imports a copy of a preload's file
        os.register_at_fork(after_in_child=pin.load)  # a fork server may have started before the code was pinned
    else:
        sys.addaudithook(pin.audit)


pin = Pin(*(os.environ.get(f"CURATOR_CLUSTER_{name}", "") for name in ("CODE", "CODE_WORKDIR", "CODE_ROLE")))

"""Sorts the errors of the libraries behind fsspec into a few kinds, and says for each what the user can do."""

from __future__ import annotations

import errno
import itertools
import re
from collections.abc import Iterable

EXTRAS = {"s3": "s3", "gs": "gcs", "abfs": "azure", "abfss": "azure", "http": "http", "https": "http", "hf": "hf"}
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# The libraries share no base classes, and any of them may be missing. So these match the names of classes.
NO_ANSWER = re.compile(r"Connect|Time[oO]ut|Payload|Incomplete|Transport|HTTPClient|Proxy|Service(Request|Response)")
NO_CREDENTIALS = re.compile(r"Credential|Auth|Token|Refresh|ProfileNotFound")
URL_SECRETS = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*(?=@)|(?<=\?)[^\s'\"]*=[^\s'\"]*")
ABOUT_CREDENTIALS = "provide or renew them in the library's usual way, or through storage_options"


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error."""
    for one in _chain(error):
        response = getattr(one, "response", None)
        of_boto = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        own = (getattr(holder, name, None) for holder in (one, response) for name in ("status", "status_code", "code"))
        for status in itertools.chain([of_boto], own):
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None


def is_passing(error: BaseException) -> bool:
    """Whether the same request may work later: throttling, a server's error, a lost connection."""
    if status := status_of(error):
        return status in PASSING_STATUSES or "RequestTimeout" in str(_chain(error)[-1])
    return _is_named(error, NO_ANSWER) and not _is_named(error, NO_CREDENTIALS)


def translated(error: Exception, url: str, secrets: Iterable[str]) -> OSError:
    """An error of Python's own, whose `strerror` has the cause and the fix, and no secret."""
    status, words = status_of(error), _in_brief(error, secrets)
    if isinstance(error, ImportError):
        extra = EXTRAS.get(url.partition(":")[0])
        fix = f'install curator-cluster with its extra, as in pip install ".[{extra}]"' if extra else "install it"
        return OSError(errno.ENOPROTOOPT, f"the library for this kind of URL is missing ({words}): {fix}", url)
    if is_passing(error):
        trouble = "keeps failing" if status else "does not answer"
        return ConnectionError(errno.EIO, f"the store {trouble} ({words}): check its address, or try again later", url)
    if not status and _is_named(error, NO_CREDENTIALS):
        return PermissionError(errno.EACCES, f"there are no valid credentials ({words}): {ABOUT_CREDENTIALS}", url)
    if status in (401, 403) or isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        why = f"access is refused ({words}). The credentials may be missing, expired or not permitted to do this"
        return PermissionError(errno.EACCES, f"{why}: {ABOUT_CREDENTIALS}", url)
    if status in (404, 410) or isinstance(error, FileNotFoundError | NotADirectoryError):
        return missing(url)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return OSError(errno.ENOSPC, "a disk is full", url)
    return OSError(errno.EIO, f"the request has failed ({words}): check the URL, credentials and storage_options", url)


def missing(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "there is no such object: correct the URL", url)


def without(secrets: Iterable[str], words: str) -> str:
    for secret in secrets:
        words = words.replace(secret, "...")
    return words


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    return chain


def _is_named(error: BaseException, names: re.Pattern[str]) -> bool:
    return any(names.search(kind.__name__) for one in _chain(error) for kind in type(one).__mro__)


def _in_brief(error: BaseException, secrets: Iterable[str]) -> str:
    root = _chain(error)[-1]
    words = without(secrets, f"{type(root).__name__}: {root}")
    return " ".join(URL_SECRETS.sub("...", words).split())[:300].rstrip(".")

"""Opens the library behind a URL, with the settings that `map_shards` needs of it."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Mapping
from typing import Any

WEB = ("http", "https")


def open_library(root: str, given: Mapping[str, Any]) -> Any:
    """By itself, fsspec would share the instance with the user's code, and keep each listing for ever."""
    import fsspec

    fsspec.get_filesystem_class(scheme := root.partition(":")[0])  # which raises ImportError, with the library's name
    options = _merged(_merged(_defaults(scheme), fsspec.config.conf.get(scheme, {})), given)
    fs = fsspec.core.url_to_fs(f"{root}/", **options | {"skip_instance_cache": True})[0]
    if scheme != "hf":  # whose library depends on its listings, and is opened anew for each call
        fs.dircache.use_listings_cache = False
    if scheme == "s3" and "session" not in options:
        _parse_times_quickly(fs)
    return fs


def _defaults(scheme: str) -> dict[str, Any]:
    if scheme == "s3":
        return {"max_concurrency": 4, "config_kwargs": {"max_pool_connections": 64}}
    if scheme in WEB:
        import aiohttp

        # By default, aiohttp ends a download after five minutes, and may unpack a .gz file under its old name.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=60)
        client = {"timeout": timeout, "auto_decompress": False, "trust_env": True}
        return {"encoded": True, "headers": {"Accept-Encoding": "identity"}, "client_kwargs": client}
    return {}


def _parse_times_quickly(fs: Any) -> None:
    """botocore spends half of a listing on the objects' times, with a parser for every notation."""
    with contextlib.suppress(Exception):  # the first request will say what is wrong
        from botocore.utils import parse_timestamp

        def parse(text: Any) -> Any:
            try:
                return datetime.datetime.fromisoformat(text.replace("Z", "+00:00"))
            except (ValueError, AttributeError):
                return parse_timestamp(text)

        fs.connect()
        fs.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=parse)


def _merged(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    both = (key for key, value in given.items() if isinstance(value, Mapping) and isinstance(defaults.get(key), dict))
    return {**defaults, **given, **{key: {**defaults[key], **given[key]} for key in both}}

"""Inputs from a web server on loopback, and from a stand-in for Hugging Face's hub."""

import email.utils
import gzip
import hashlib
import json
import urllib.parse
from pathlib import Path

import pytest

import curator_cluster as cc
from curator_cluster.errors import BadInput
from support.proxy import Quiet, Server
from support.sharding import outputs, shards_command, snapshot, starts, upper
from support.stores import KEY


class Files(Quiet):
    def do_GET(self):
        web, url = self.server, urllib.parse.urlsplit(self.path)
        name = urllib.parse.unquote(url.path[1:])
        web.requests.append((self.command, name, self.headers.get("Authorization")))
        if status := web.fault(self.command, name, url.query):
            self.answer(status)
        elif (data := web.files.get(f"{name}?{url.query}", web.files.get(name))) is None:
            self.answer(404)
        else:
            self.answer(200, data, web.headers_of(data))

    do_HEAD = do_GET


@pytest.fixture
def web():
    server = Server(Files)
    server.files, server.requests, server.fault = {"x/a.txt": b"a", "y/b%20c.txt": b"b"}, [], lambda *_: None
    server.headers_of = lambda data: {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
    server.urls = [f"{server.url}/x/a.txt", f"{server.url}/y/b%2520c.txt"]
    yield server
    server.close()


def downloads(web):
    names = sorted(name for method, name, _ in web.requests if method == "GET")
    web.requests.clear()
    return names


VALIDATORS = {
    "an ETag": (None, 0),
    "an old time": (lambda data: {"Last-Modified": email.utils.formatdate(sum(data), usegmt=True)}, 0),
    "nothing": (lambda _: {}, 2),
}


@pytest.mark.parametrize(("headers_of", "compared"), VALIDATORS.values(), ids=VALIDATORS)
def test_a_change_is_seen_whatever_the_server_says_of_a_file(client, web, headers_of, compared):
    def call():
        return cc.map_shards(upper(), web.urls, "out")

    web.headers_of = headers_of or web.headers_of
    call()
    assert (outputs(), len(downloads(web)), len(starts())) == ({"a.txt": "A", "b%20c.txt": "B"}, 2, 2)
    assert (call().skipped, len(downloads(web))) == (2, compared)
    web.files["x/a.txt"] = b"z"
    assert (call().done, outputs()["a.txt"]) == (1, "Z")


def test_a_url_that_is_left_out_stays_and_one_that_is_gone_needs_a_decision(client, web):
    cc.map_shards(upper(), web.urls, "out")
    assert cc.map_shards(upper(), web.urls[0], "out").outputs == [Path("out/a.txt").absolute()]
    del web.files["y/b%20c.txt"]
    with pytest.raises(BadInput, match=f"{web.urls[1]}: there is no such object"):
        cc.map_shards(upper(), web.urls, "out")
    with pytest.raises(BadInput, match=f"1 input that is gone: {web.urls[1]}"):
        cc.map_shards(upper(), web.urls[:1], "out")
    cc.map_shards(upper(), web.urls[:1], "out", orphans="remove")
    assert (outputs(), shards_command()["done"]) == ({"a.txt": "A"}, 1)


def test_throttling_is_waited_out_and_a_packed_file_arrives_as_it_is(client, web):
    refusals = iter([429, 503] * 4)
    web.files["a.gz"], web.fault = gzip.compress(b"text"), lambda *_: next(refusals, None)
    web.headers_of = lambda data: {"ETag": "1", "Content-Encoding": "gzip"}
    cc.map_shards(
        lambda source, target: target.write_bytes(gzip.decompress(source.read_bytes())),
        f"{web.url}/a.gz",
        "out",
        suffix=".txt",
        retries=0,
    )
    assert outputs() == {"a.txt": "text"}


def test_a_signature_or_a_login_in_a_url_is_used_and_never_shown_stored_or_compared(client, web, capsys):
    def signed(signature):
        return [f"{url}?X-Amz-Signature={signature}".replace("//", "//me:plainpassword@") for url in web.urls]

    web.fault = lambda method, _, query: 403 if method == "HEAD" or "X-Amz-Signature=sesame" not in query else None
    first = cc.map_shards(upper(on_a="raise ValueError(source)"), signed("sesame1"), "out", retries=0, max_failed=1)
    assert (first.failed[0].source, first.failed[0].cause) == (web.urls[0], f"ValueError: {web.urls[0]}")
    assert all(login for _, _, login in web.requests)
    assert (cc.map_shards(upper(), first.failed, "out").done, len(starts())) == (1, 2)
    assert cc.map_shards(upper(), signed("sesame2"), "out").skipped == 2
    with pytest.raises(BadInput, match="access is refused") as refusal:
        cc.map_shards(upper(), signed("expiredsesame"), "out")
    said = f"{first} {refusal.value} {capsys.readouterr()} {snapshot()} {json.dumps(shards_command())}"
    assert ("sesame" in said, "plainpassword" in said, "comparing" in said) == (False, False, False)


def test_a_query_that_chooses_the_content_counts(client, web):
    web.files |= {"get?day=1": b"one", "get?day=2": b"two"}
    web.headers_of = lambda _: {"ETag": "the same"}
    for day, text in ((1, "ONE"), (2, "TWO")):
        cc.map_shards(upper(), [f"{web.url}/get?day={day}"], "out")
        assert outputs() == {"get": text}


def test_options_go_only_to_the_store_that_they_are_for(client, web, bucket):
    cc.map_shards(upper(), web.urls, bucket / "out", storage_options=bucket.options)
    assert (bucket.outputs(), {login for _, _, login in web.requests}) == ({"a.txt": "A", "b%20c.txt": "B"}, {None})
    web.requests.clear()
    by_store = {"http": {"headers": {"Authorization": "Bearer abc"}}, "s3": {"key": KEY}, bucket.url: bucket.options}
    assert cc.map_shards(upper(), web.urls, bucket / "out", storage_options=by_store).skipped == 2
    assert {login for _, _, login in web.requests} == {"Bearer abc"}
    web.requests.clear()
    cc.map_shards(upper(), bucket / "out", "two", storage_options=by_store)  # which looks at the inputs before
    assert {login for _, _, login in web.requests} == {None}


class Hub(Quiet):
    """The requests of `HfFileSystem`, for one data set."""

    def entries(self):
        files = self.server.files
        folders = {name.rpartition("/")[0] for name in files} - {""}
        described = [{"type": "directory", "path": name, "oid": "0"} for name in folders]
        return described + [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]

    def do_GET(self):
        path, _, query = urllib.parse.unquote(self.path).partition("?")
        if "/me/corpus" not in path:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif name := path.partition("/resolve/main/")[2]:
            self.server.requests.append((self.command, name, None))
            self.answer(200, self.server.files[name])
        elif "/tree/main" in path:
            folder = path.partition("/tree/main")[2].strip("/")
            inside = [one for one in self.entries() if one["path"].startswith(f"{folder}/".lstrip("/"))]
            shown = [
                one for one in inside if "recursive=true" in query.lower() or one["path"].rpartition("/")[0] == folder
            ]
            self.answer(200, json.dumps(shown).encode()) if inside else self.answer(
                404, b"{}", {"X-Error-Code": "EntryNotFound"}
            )
        else:
            self.answer(200, json.dumps({"id": "me/corpus", "sha": "0" * 40}).encode())

    def do_POST(self):
        asked = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.answer(200, json.dumps([one for one in self.entries() if one["path"] in asked]).encode())


def test_a_data_set_on_the_hub_is_listed_and_read(client):
    hub = Server(Hub)
    hub.files, hub.requests = {"README.md": b"", "data/a.txt": b"a", "data/b.txt": b"b"}, []

    def call(inputs):
        return cc.map_shards(upper(), inputs, "out", storage_options={"endpoint": hub.url, "token": False})

    try:
        assert (call("hf://datasets/me/corpus/data/*.txt").done, downloads(hub)) == (2, ["data/a.txt", "data/b.txt"])
        hub.files["data/b.txt"] = b"z"
        assert (call("hf://datasets/me/corpus/data").done, outputs()) == (1, {"a.txt": "A", "b.txt": "Z"})
        downloads(hub)
        assert (call(["hf://datasets/me/corpus/data/a.txt"]).skipped, downloads(hub)) == (1, [])
        with pytest.raises(BadInput, match="hf://datasets/me/typo"):
            call("hf://datasets/me/typo")
    finally:
        hub.close()

"""The rules for URLs, for the stamps of objects and for the errors of stores. Nothing here makes a request."""

import datetime
import email.utils
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curator_cluster.provenance.redaction import Redactor
from curator_cluster.shards.storage.access import Access
from curator_cluster.shards.worker import copies, locations, stamps, store_errors
from curator_cluster.shards.worker.stamps import BY_CONTENT, BY_VERSION, UNSURE

PLACES = st.builds(
    lambda root, parts: "/".join([root, *parts]) or "/",
    st.sampled_from(["", "s3://one", "s3://two", "gs://one"]),
    st.lists(st.sampled_from(["a", "b", "c:", "d e", "..f"]), max_size=4),
)


@given(PLACES, PLACES)
def test_the_way_from_any_folder_leads_to_the_location(location, start):
    assert locations.resolve(start, locations.relative(location, start)) == location
    for parent in locations.parents_of(location):
        assert locations.is_inside(location, parent) and locations.root_of(parent) == locations.root_of(location)


@pytest.mark.parametrize(
    ("typed", "location"),
    [
        ("s3://b", "s3://b"),
        ("s3://b/", "s3://b"),
        ("S3://b/Raw//", "s3://b/Raw"),
        ("s3:/b/raw", "s3://b/raw"),
        ("gcs://b/raw", "gs://b/raw"),
        ("az://c/raw", "abfs://c/raw"),
        ("abfss://c@account.dfs.core.windows.net/raw", "abfss://c@account.dfs.core.windows.net/raw"),
        ("hf://datasets/me/corpus@v2/a.txt\n", "hf://datasets/me/corpus@v2/a.txt"),
        ("HTTPS://me:word@Example.org/A.gz?sig=1#top", "https://example.org/A.gz"),
        ("file:///data/raw", "/data/raw"),
        ("/data/12:30/raw", "/data/12:30/raw"),
    ],
)
def test_a_location_has_one_spelling_and_no_secret(typed, location):
    assert Access().locate(typed, "inputs") == location


def test_a_upath_brings_its_own_options():
    class UPath(SimpleNamespace):
        def __str__(self):
            return "s3://b/raw"

    access = Access({"anon": True})
    assert access.locate(UPath(protocol="s3", storage_options={"secret": "long enough"}), "inputs") == "s3://b/raw"
    assert (access.options_for("s3://b"), [*access.secrets.values()]) == (
        {"anon": True, "secret": "long enough"},
        ["long enough"],
    )


@pytest.mark.parametrize(
    "url", ["s3://b/../x", "s3://b/a//x", "s3://b/./x", "https://h/%2e%2e/x", "https://h/a%2f..%2fx"]
)
def test_no_name_leads_out_of_the_scratch_folder(url):
    with pytest.raises(OSError, match="no file can have this name"):
        copies.local_name(url)


NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("info", "certainty"),
    [
        ({"ETag": '"0123456789abcdef0123456789abcdef"'}, BY_CONTENT),
        ({"ETag": "0123456789abcdef0123456789abcdef-12"}, BY_CONTENT),
        ({"etag": "CKih16", "md5Hash": "1B2M2Y8Asg=="}, BY_CONTENT),
        ({"blob_id": "e69de29"}, BY_CONTENT),
        ({"etag": '"0x8DC"'}, BY_VERSION),
        ({"ETag": 'W/"5f-1a"'}, BY_VERSION),
        ({"Last-Modified": email.utils.formatdate(NOW - 60, usegmt=True)}, BY_VERSION),
        ({"Last-Modified": email.utils.formatdate(NOW - 1, usegmt=True)}, UNSURE),
        ({"mtime": datetime.datetime.fromtimestamp(NOW, datetime.timezone.utc)}, UNSURE),
        ({"mtime": NOW - 60.0}, BY_VERSION),
        ({}, UNSURE),
    ],
)
def test_a_stamp_says_how_sure_it_is(info, certainty, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOW)
    stamp = stamps.of_object({"size": 5, **info})
    assert (stamp[0], stamp[2]) == (5, certainty)
    assert stamps.of_found({"a": stamp, "b": (1, 1, BY_CONTENT), ".shards/c": (9, 9, UNSURE)})[::2] == (6, certainty)


def error(name, **attributes):
    return type(name, (Exception,), attributes)("at https://me:word@host/a?sig=abc with topsecret")


@pytest.mark.parametrize(
    ("raised", "kind", "words"),
    [
        (error("HttpError", code=429), ConnectionError, "keeps failing"),
        (error("HttpResponseError", status_code=503), ConnectionError, "keeps failing"),
        (error("HfHubHTTPError", response=SimpleNamespace(status_code=502)), ConnectionError, "keeps failing"),
        (error("ServiceRequestError"), ConnectionError, "does not answer"),
        (error("ReadTimeout"), ConnectionError, "does not answer"),
        (error("HttpError", code=401), PermissionError, "access is refused"),
        (OSError("Forbidden: b/a"), PermissionError, "access is refused"),
        (error("RefreshError"), PermissionError, "no valid credentials"),
        (error("ClientAuthenticationError"), PermissionError, "no valid credentials"),
        (error("ClientResponseError", status=410), FileNotFoundError, "no such object"),
        (error("HttpError", code=400), OSError, "the request has failed"),
        (ImportError("Please install gcsfs"), OSError, 'pip install ".[gcs]"'),
    ],
)
def test_each_librarys_error_gets_its_kind_and_loses_its_secrets(raised, kind, words):
    translated = store_errors.translated(raised, "gs://b/a", ["topsecret"])
    assert (type(translated), translated.filename, words in translated.strerror) == (kind, "gs://b/a", True)
    assert not any(secret in str(translated) for secret in ("word", "abc", "topsecret"))


@pytest.mark.parametrize(
    "line",
    [
        'storage_options={"key": "me", "secret": "SECRET"}',
        'storage_options=dict(client_kwargs={"aws_secret_access_key": "SECRET"})',
        'storage_options={"account_name": "me", "account_key": "SECRET"}',
        'storage_options={"connection_string": "AccountName=me;AccountKey=SECRET;EndpointSuffix=core.windows.net"}',
        'storage_options={"sas_token": "sv=2024-11-04&sp=rl&sig=SECRET"}',
        'inputs = ["https://me.example.org/a.gz?sv=2024-11-04&sig=SECRET&sp=r"]',
        'inputs = ["https://me.example.org/a.gz?X-Amz-Security-Token=SECRET&X-Amz-Signature=SECRET"]',
    ],
)
def test_the_record_of_a_script_has_none_of_its_storage_secrets(line):
    secret = "wJ4lrXUtn7EMI/K7MDENG%2BbPxR3fiCY5EXAMPLE=="
    recorded = Redactor({}, {}).of_file("pipeline.py", line.replace("SECRET", secret).encode()).decode()
    assert "K7MDENG" not in recorded and "<masked:" in recorded


def test_the_secrets_of_every_bucket_are_known_and_a_buckets_name_makes_no_option_secret():
    options = {
        f"s3://{name}": {"secret": f"secret of {name}", "endpoint_url": "http://host"} for name in ("a", "tokens")
    }
    access = Access(options)
    for name in ("c", "d"):
        path = type("UPath", (), {"protocol": "s3", "__str__": lambda _, name=name: f"s3://{name}"})()
        path.storage_options = {"secret": f"secret of {name}"}
        access.locate(path, "inputs")
    assert sorted(access.secrets.values()) == [f"secret of {name}" for name in ("a", "c", "d", "tokens")]

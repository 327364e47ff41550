"""No secret stands in a file that a job writes."""

import json
import urllib.parse

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curator_cluster.masking import SECRET_NAMES, Mask, StreamMask

ODD = 'it\'s a "p\\w"/\u00e9+x'
KEY = "-----BEGIN KEY-----\nMIIEvQIBADANBgkq\nhkiG9w0BAQEFAASC\n-----END KEY-----\n"


def mask_of(**secrets):
    return Mask({**secrets, SECRET_NAMES: " ".join(secrets)})


@pytest.mark.parametrize("secret", ["hunter2", ODD, "only's", KEY])
@pytest.mark.parametrize(
    "written",
    [
        str,
        repr,
        json.dumps,
        urllib.parse.quote,
        urllib.parse.quote_plus,
        lambda secret: repr(secret.encode()),
        lambda secret: repr(repr(ValueError(f"no {secret}"))),  # as in Dask's log
        lambda secret: repr(repr(ValueError(f'"no" {secret}'))),
    ],
)
def test_a_secret_is_masked_however_python_writes_it(secret, written):
    masked = mask_of(PIN=secret).apply(written(secret))
    assert "<PIN>" in masked
    assert not [word for word in ("hunter", "it", "only", "MIIE", "hkiG", "+x") if word in masked]


@pytest.mark.parametrize(
    ("environ", "words", "masked"),
    [
        ({"HF_TOKEN": "hf_abcdefgh"}, "bad hf_abcdefgh!", "bad <HF_TOKEN>!"),
        ({"DB": "pg://me:opensesame@db", SECRET_NAMES: "DB"}, "wrong: opensesame", "wrong: <DB>"),
        ({"A": "1234", "B": "12345", SECRET_NAMES: "A B"}, "12345 1234", "<B> <A>"),
        ({"PIN": KEY, SECRET_NAMES: "PIN"}, "  hkiG9w0BAQEFAASC", "  <PIN>"),
        ({"ON": "1", "EMPTY": "", SECRET_NAMES: "ON EMPTY"}, "1 of 10", "1 of 10"),
        ({"TOKENIZER": "bert-base", "GIT_AUTHOR_NAME": "Somebody"}, "bert-base Somebody", "bert-base Somebody"),
        ({"TOKEN_FILE": "/run/token", "MAX_TOKENS": "4096"}, "/run/token 4096", "/run/token 4096"),
    ],
)
def test_what_is_masked(environ, words, masked):
    assert Mask(environ).apply(words) == masked


@given(st.text("abc", min_size=4, max_size=9), st.lists(st.text("abc \n", max_size=6), max_size=6), st.data())
def test_a_stream_loses_its_secrets_and_nothing_else_however_it_is_cut(secret, others, data):
    whole = secret.join(others).encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=20)))
    stream = StreamMask(mask_of(S=secret))
    pieces = [whole[start:end] for start, end in zip([0, *cuts], [*cuts, len(whole)], strict=True)]
    masked = b"".join(map(stream.feed, pieces)) + stream.finish()
    assert secret.encode() not in masked
    assert masked.replace(b"<S>", secret.encode()) == whole


def test_a_prompt_or_a_progress_bar_is_not_held_back():
    assert StreamMask(mask_of(S="hunter2")).feed(b"50% |###") == b"50% |###"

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


LEAKY = """
    import curator_cluster as cc, logging
    def leak(argument, *_):
        print("printed", os.environ["PIN"])
        logging.warning("logged %r", os.environ["PIN"])
        subprocess.run('echo "from a child $PIN" >&2', shell=True)
        # A message that is too long loses its middle, here or there.
        raise ValueError("x" * int(str(argument)[-3:]) + os.environ["PIN"] + "y" * 400)
    client, pin = Client(), os.environ["PIN"]
    client.run_on_scheduler(lambda: print("on the scheduler", pin))
    for name in ("in/125", "in/975"):
        pathlib.Path(name).parent.mkdir(exist_ok=True), pathlib.Path(name).touch()
    cc.map_shards(leak, "in", "out", retries=0, max_failed=2)
    print("the script prints", pin)
    client.submit(leak, f"{pin}135", key=f"leak-{pin}").result()
"""


def test_a_colleague_finds_no_secret_in_any_file_of_the_job(slurm, testbed):
    """The secret's name is plain, so only `secrets` can tell that it is one."""
    secret = "Zq7Xw9Lk2Vb8's\"Jm4Rt6Hy1Pd3"
    stages = [
        {"name": "ranks", "run": 'echo "rank $PIN"', "cluster": {"mode": "per-node"}},
        {"name": "tasks", "run": f"python {slurm.script(LEAKY)}"},
    ]
    file = slurm.job_file(
        num_nodes=2, secrets={"PIN": None}, setup='echo "setup $PIN"', stages=stages, cluster={"workers": 1}, slurm={}
    )
    slurm.cli("submit", file, "--wait", env={"PIN": secret}).exits(1)
    slurm.cli("report").exits(0)
    assert "<PIN>" in slurm.cli("tasks", "--errors").exits(0).stdout

    def found(pattern):
        return testbed.as_second_user("login", "grep", "-rlE", pattern, slurm.dir, check=False).split()

    assert found("Zq7X|Vb8|Jm4R|1Pd3") == []
    masked = {path.rpartition("/")[2] for path in found("(<|&lt;)PIN")}
    logs = {"output.log", "scheduler.log", "setup_0.log", "setup_1.log", "rank_0.log", "rank_1.log"}
    assert masked >= {*logs, "state.json", "done.txt", "report.html"}
    for words in ("printed <PIN>", "logged '<PIN>'", "from a child <PIN>"):
        assert words in slurm.logs()


def test_a_preload_that_fails_and_the_commands_own_words_show_no_token(box):
    box.write("broken.py", "import os\ndef dask_setup(worker): raise KeyError(os.environ['HF_TOKEN'])")
    job = box.cli("run", "--preload", "broken.py", "--", "echo", "hf_abcdefgh", env={"HF_TOKEN": "hf_abcdefgh"})
    job.exits(125).says("KeyError: '<HF_TOKEN>'")
    written = [path.read_text() for path in box.job.rglob("*") if path.is_file()]
    assert "hf_abcdefgh" not in "".join([job.output, *written])


def test_data_on_standard_output_is_left_as_it_is(box):
    job = box.cli("run", "--workers", 1, "--command", "echo $A_TOKEN; echo $A_TOKEN >&2", env={"A_TOKEN": "abcdefgh"})
    assert job.exits(0).stdout == "abcdefgh\n"
    assert "\n<A_TOKEN>\n" in job.stderr

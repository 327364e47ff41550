"""What the record masks, what it leaves, and that a mask can be undone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curator_cluster.provenance import redaction
from curator_cluster.provenance.redaction import Redactor
from support.record import TOKEN

RANDOM = "a1b2c3d4e5f6a7b8c9d0e1f2"


@pytest.mark.parametrize(
    ("file", "line", "secret"),
    [
        ("a.py", 'login("{}")', TOKEN),
        ("a.py", "password = '{}'", "hunter2"),
        ("a.py", 'DB_PASS: str = "{}"', "two words"),
        ("a.py", 'connect(user="u", passwd="{}")', "p@ss;w0rd"),
        ("a.py", '{{"api_key": "{}"}}', "abcdefgh"),
        ("a.py", 'os.environ["WANDB_API_KEY"] = "{}"', RANDOM),
        ("a.py", 'os.getenv("MY_TOKEN", "{}")', "abcdefgh"),
        ("a.py", 'add_argument("--password", default="{}")', "abcdefgh"),
        ("a.py", 'run(["x", "--token", "{}"])', "abcdefgh"),
        ("a.py", 'key = make(api_key="{}")', "abcdefgh"),
        ("a.py", 'load(name, token="{}")', RANDOM),
        ("a.py", 'S3FileSystem(key="{}")', "AKIA" + "ABCDEFGHIJ012345"),
        ("a.py", 'URL = "postgres://me:{}@db/x"', "s3cr:t@"[:-1]),
        ("a.py", 'URL = "https://x/y?a=1&sig={}&b=2"', RANDOM),
        ("a.py", '{{"Authorization": "Bearer {}"}}', RANDOM),
        ("a.py", 'PEM = """{}"""', "-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----"),
        ("a.sh", "export AWS_SECRET_ACCESS_KEY={}", "abc/def+ghi"),
        ("a.sh", "PGPASSWORD={} psql", "hunter2"),
        ("a.sh", "python x.py --hf-token {} --n 3", "abcdefgh"),
        ("a.sh", "python x.py --api-key={}", "abcdefgh"),
        ("a.sh", "git clone https://{}@example.com/x", RANDOM),
        ("a.sh", "curl -u me:{} example.com", "hunter2"),
        ("a.yaml", "db:\r\n  password: {}\r\n", "hunter2"),
        ("a.ini", "secret = {}", "hunter2"),
    ],
)
def test_a_secret_is_masked_and_nothing_else(file, line, secret):
    masked = Redactor({}, {}).of_file(file, line.format(secret).encode()).decode()
    (name,) = redaction.PLACEHOLDER.findall(masked)
    assert masked == line.format(f"<masked:{name}>")
    assert redaction.values_in(masked, line.format(secret)) == {name: secret}


@pytest.mark.parametrize(
    "line",
    [
        'pad_token = "<pad>"; EOS_TOKEN = "endoftext"; MAX_TOKENS = "4096"; token = "running"',
        'sort(key="document_id"); TEXT_KEY = "raw_content_v2"; tokenizer = "meta-llama/Llama-3-8B"',
        'password = os.environ["DB_PASSWORD"]; api_key = args.api_key; names = {"api_key": "OPENAI_API_KEY"}',
        'credentials = "/etc/gcp.json"; url = f"https://{user}:{password}@host"; passes = "three"',
        'name = "task-classifier-with-a-long-name"; revision = "0123456789abcdef0123456789abcdef01234567"',
    ],
)
def test_a_pipelines_own_words_stay(line):
    assert Redactor({}, {}).of_file("a.py", line.encode()).decode() == line


@pytest.mark.parametrize(
    ("name", "value", "is_masked"),
    [
        ("HF_TOKEN", "abcd", True),
        ("db_password", "hunter2", True),
        ("ANY", TOKEN, True),
        ("WANDB", RANDOM, True),
        ("DATABASE", "mysql://me:hunter2@db", True),
        ("LICENSE_KEY", RANDOM, True),
        ("COMMIT", RANDOM, False),
        ("TEXT_KEY", "raw_content", False),
        ("MAX_TOKENS", "409600", False),
        ("TOKENIZER", "gpt2-medium", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/x.json", False),
        ("INPUT", "s3://bucket/CC-MAIN-2024-10/a1b2c3d4e5f6", False),
    ],
)
def test_a_variable_is_masked_by_its_name_or_its_look(name, value, is_masked):
    assert ("<masked:" in Redactor({}, {}).of_value(name, value, is_variable=True)) == is_masked


def test_a_known_secret_is_masked_wherever_it_stands_and_two_never_share_a_name():
    redactor = Redactor({"MY_TOKEN": "plain words", "PWD": "somewhere"}, {"S": "masked"})
    words = redactor.of_text("f('plain words') masked somewhere; password=first; password=second")
    assert (
        words == "f('<masked:MY_TOKEN>') <masked:S> somewhere; password=<masked:PASSWORD>; password=<masked:PASSWORD_2>"
    )


PIECES = [
    "password",
    "token",
    "=",
    ": ",
    '"',
    "'",
    " ",
    "\n",
    "--",
    "hunter2",
    TOKEN,
    "://",
    "@",
    "İ",
    "\udcff",
    RANDOM,
]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_masking_can_be_undone_and_leaves_no_token(words):
    redactor = Redactor({}, {})
    masked = redactor.of_text(words)
    assert TOKEN not in masked
    assert redaction.fill_in(masked, {name: secret for secret, name in redactor._names.items()}) == words


def test_another_text_gives_no_values():
    assert redaction.values_in("a <masked:X> b", "a 1 c") is redaction.values_in("a <masked:X> b", "a 1\n2 b") is None

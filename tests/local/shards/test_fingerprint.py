"""The fingerprint of what curators write: it sees each real change, and is the same in any other process and folder."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from curator_cluster import records
from curator_cluster.shards import fingerprint
from curator_cluster.shards.recipes import Comparison
from curator_cluster.shards.record import Recipe
from support import environments

RULES = """
    import os, re, sqlite3, threading
    from pathlib import Path
    MIN_WORDS = 20
    UNUSED = 1
    LOCK = threading.Lock()
    SPAM = re.compile(r"buy\\s+now", re.IGNORECASE)
    STOP = {"the", "and", "of", "to", "in", "is"}
    BLOCKLIST = Path(__file__).with_name("blocklist.txt")
    DATABASE = ":memory:"
    SEEN = sqlite3.connect(DATABASE, timeout=5, uri=bool(os.getenv("AS_URI")))
    def is_good(text):
        "Long enough."
        with LOCK, SEEN:
            words = [word for word in text.split() if word not in STOP and word not in {"a", "an", "der", "die"}]
        try:
            return len(words) >= MIN_WORDS and not SPAM.search(text) and text not in BLOCKLIST.read_text()
        except OSError:
            return False
    def other():
        return UNUSED
    def setting(name):
        return os.getenv(name)
"""
LATE = """
    import a_library_that_only_the_workers_have
    from helpers import deep
    SCALE = 3
    def score(text):
        # the model
        return len(text) * SCALE + deep.offset()
    def spare():
        return 1
"""
SCRIPT = """
    import argparse, collections, dataclasses, enum, functools, logging, os, random, typing
    from pathlib import Path
    import rules
    from rules import is_good
    log = logging.getLogger("filter")
    HERE = Path(__file__).absolute().parent
    MODEL_DIR = os.path.join(HERE, "model")
    TRACE = HERE / "trace.log"
    HF_TOKEN, JOB = os.environ["HF_TOKEN"], os.environ["SLURM_JOB_ID"]
    args = argparse.Namespace(max_tokens=512, shard=os.environ["SLURM_ARRAY_TASK_ID"])
    class Mode(enum.Enum):
        FAST = "fast"
        EXACT = "exact"
    @dataclasses.dataclass(frozen=True)
    class Config:
        ratio: float = 0.6
        mode: Mode = Mode.FAST
        languages: frozenset = frozenset({"en", "de", "fr", "it"})
    class Span(typing.NamedTuple):
        start: int
        end: int = 9
    def traced(function):
        @functools.wraps(function)
        def wrapper(*arguments):
            with TRACE.open("a") as file:
                file.write("called")
            return function(*arguments)
        return wrapper
    @traced
    def tidy(text, width=80):
        return text.strip()[:width]
    @functools.lru_cache
    def load_model():
        return (MODEL_DIR, HERE, HF_TOKEN, JOB, "small")
    def at_least(count):
        return lambda text: len(text) > count
    class Base:
        def prepare(self, text):
            return text.lower()
    class Scorer(Base):
        model = None
        BATCH = 32
        def __init__(self, threshold):
            self.threshold, self.shuffle = threshold, random.Random(7)
            self.steps = collections.OrderedDict(first=at_least(5), second=tidy)
        @functools.cached_property
        def tokenizer(self):
            return [os.getpid(), "bpe"]
        def __call__(self, source, target, config):
            import late
            self.model = self.model or load_model()
            log.info(os.environ.get("TMPDIR"), os.environ["SLURM_ARRAY_TASK_ID"], os.environ["HF_TOKEN"])
            text = self.prepare(source.read_text())[: args.max_tokens]
            if is_good(text) and rules.setting("LANGUAGE_CODE") and os.environ.get("MIN_SCORE", "0"):
                target.write_text(str([late.score(text), Span(1), rules.MIN_WORDS, os.environ.get("TEXT_KEY")]))
    def unrelated():
        return 1
    function = functools.partial(Scorer(0.5), config=Config())
    # used before the call
"""
PROJECT = {
    "rules.py": RULES,
    "late.py": LATE,
    "helpers/deep.py": "def offset():\n    return 100",
    "blocklist.txt": "casino",
    "script.py": SCRIPT,
}
VARIABLES = {"HF_TOKEN": "hf_first_secret", "SLURM_JOB_ID": "4711", "SLURM_ARRAY_TASK_ID": "0", "MIN_SCORE": "20"}
# One new Python takes the fingerprints of all cases, each in a child that it forks.
TAKE = """
import json, os, runpy, sys, types
from curator_cluster import records
from curator_cluster.shards import fingerprint
from curator_cluster.shards.record import Recipe
for folder in sys.argv[1:]:
    if child := os.fork():
        assert not os.waitpid(child, 0)[1], folder
        continue
    os.chdir(folder), sys.path.insert(0, folder), os.environ.update(json.load(open("variables.json")))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath("script.py")
    exec(compile(open("script.py").read(), main.__file__, "exec"), vars(main))
    taken = fingerprint.take(main.function, os.path.abspath("work/out"))
    recipe = Recipe(taken.name, parts=taken.parts, not_compared=taken.not_compared)
    with open("recipe.json", "w") as file:
        json.dump(records.to_json(recipe), file)
    os._exit(0)
"""
# Each is a file or $, what stands there, what takes its place, and the words that name the change.
CHANGES = [
    ("script.py", "[: args.max_tokens]", "[args.max_tokens :]", "`Scorer.__call__` has changed"),
    ("script.py", "text.lower()", "text.upper()", "`Base.prepare` has changed"),
    ("script.py", "text.strip()", "text.rstrip()", "`tidy` has changed"),
    ("script.py", "width=80", "width=72", "`width` was 80, is 72"),
    ("script.py", '"small"', '"large"', "`load_model` has changed"),
    ("script.py", '"bpe"', '"words"', "`Scorer.tokenizer` has changed"),
    ("script.py", "at_least(5)", "at_least(6)", "`count` was 5, is 6"),
    ("script.py", "Scorer(0.5)", "Scorer(0.7)", "`Scorer.threshold` was 0.5, is 0.7"),
    ("script.py", "Random(7)", "Random(8)", "`Scorer.shuffle` has changed"),
    ("script.py", "BATCH = 32", "BATCH = 64", "`Scorer.BATCH` was 32, is 64"),
    ("script.py", "config=Config()", "config=Config(ratio=0.9)", "`config.ratio` was 0.6, is 0.9"),
    ("script.py", "config=Config()", "config=Config(mode=Mode.EXACT)", "`config.mode` has changed"),
    ("script.py", '"fr", "it"', '"fr", "es"', "`config.languages` has changed"),
    ("script.py", "end: int = 9", "end: int = 8", "was 9, is 8"),
    ("script.py", "max_tokens=512", "max_tokens=256", "`args.max_tokens` was 512, is 256"),
    ("script.py", '"model")', '"model-2")', "`MODEL_DIR` has changed"),
    ("script.py", "# used before the call", "rules.MIN_WORDS = 30", "`rules.MIN_WORDS` was 20, is 30"),
    ("rules.py", "MIN_WORDS = 20", "MIN_WORDS = 40", "`rules.MIN_WORDS` was 20, is 40"),
    ("rules.py", ">= MIN_WORDS", "> MIN_WORDS", "`rules.is_good` has changed"),
    ("rules.py", "except OSError", "except KeyError", "`rules.is_good` has changed"),
    ("rules.py", '"der", "die"', '"der", "das"', "`rules.is_good` has changed"),
    ("rules.py", "buy", "sell", "`rules.SPAM` has changed"),
    ("rules.py", ", re.IGNORECASE", "", "`rules.SPAM` has changed"),
    ("rules.py", '"in", "is"', '"in"', "`rules.STOP` has changed"),
    ("rules.py", "timeout=5", "timeout=6", "`rules.SEEN` has changed"),
    ("rules.py", '":memory:"', '""', "`rules.DATABASE` has changed"),
    ("$", "AS_URI", "1", "`$AS_URI` is new"),
    ("blocklist.txt", "casino", "poker!", "`rules.BLOCKLIST` has changed"),
    ("late.py", "SCALE = 3", "SCALE = 4", "`late.SCALE` was 3, is 4"),
    ("late.py", "len(text) *", "len(text) /", "`late.score` has changed"),
    ("helpers/deep.py", "100", "200", "`helpers.deep.offset` has changed"),
    ("$", "MIN_SCORE", "40", "`$MIN_SCORE` was 20, is 40"),
    ("$", "LANGUAGE_CODE", "de", "`$LANGUAGE_CODE` is new, and is de"),
    ("$", "TEXT_KEY", "body", "`$TEXT_KEY` is new"),
]
NO_CHANGES = [
    ("script.py", "", ""),
    ("script.py", "def traced(", "# a comment\n\n\ndef traced("),
    ("script.py", "class Base:\n", 'class Base:\n    """Now with a docstring."""\n'),
    ("script.py", "def unrelated():\n    return 1", "def unrelated():\n    return 2"),
    ("script.py", "text.strip()[:width]", "(\n text\n .strip()\n )[\n :width\n ]"),
    ("script.py", "def tidy(text, width=80):", "def tidy(text: str, width: int = 80) -> str:"),
    ("script.py", "# used before the call", "function.func.tokenizer, load_model(), tidy('x'), repr(Config())"),
    ("script.py", "# used before the call", "import copy; copy.copy(Config())"),
    ("rules.py", '"Long enough."', '"Long enough, and no spam."\n    # really'),
    ("rules.py", "UNUSED = 1", "UNUSED = 2"),
    ("rules.py", '{"the", "and",', '{"and", "the",'),
    ("late.py", "# the model", '"""The model."""'),
    ("late.py", "return 1", "return 2"),
    ("$", "HF_TOKEN", "hf_second_secret"),
    ("$", "SLURM_JOB_ID", "4712"),
    ("$", "SLURM_ARRAY_TASK_ID", "1"),
    ("$", "TMPDIR", "/var/tmp"),
    ("$", "NEVER_NAMED", "1"),
]


def recipes(python, parent, edits, seed):
    folders = []
    for index, (file, old, new, *_) in enumerate(edits):
        folders.append(folder := parent / str(index) / ("deeper/" * (index % 3)))
        for name, content in PROJECT.items():
            content = textwrap.dedent(content)
            assert name != file or old in content, old
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content.replace(old, new) if name == file else content)
        (folder / "variables.json").write_text(json.dumps({**VARIABLES, **({old: new} if file == "$" else {})}))
    environ = {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(environments.ROOT)}
    subprocess.run([python, "-B", "-c", TAKE, *folders], env=environ, check=True, cwd=parent)
    return [records.from_json(Recipe, json.loads((folder / "recipe.json").read_text())) for folder in folders]


def change(old, new):
    comparison = Comparison(new, {"old": old}, [], accept=False)
    return comparison.reason("old") and comparison.change("old")


@pytest.fixture(scope="module", params=["this Python", "3.10", "3.15"])
def taken(request, tmp_path_factory):
    """The bytecode differs from one Python to the next."""
    python = sys.executable if request.param == "this Python" else environments.python(request.param)
    (first,) = recipes(python, tmp_path_factory.mktemp("first"), NO_CHANGES[:1], seed=1)
    edits = [*CHANGES, *NO_CHANGES]
    return first, dict(zip(edits, recipes(python, tmp_path_factory.mktemp("edited"), edits, seed=2), strict=True))


def test_each_real_change_is_seen_and_named(taken):
    first, edited = taken
    named = {edit: change(first, edited[edit]) for edit in CHANGES}
    assert {edit: words for edit, words in named.items() if edit[3] not in (words or "")} == {}


def test_it_is_the_same_in_another_process_folder_and_job_and_after_edits_that_change_nothing(taken):
    first, edited = taken
    assert {edit: words for edit in NO_CHANGES if (words := change(first, edited[edit]))} == {}
    assert len({edited[edit].accept_code(edited[CHANGES[0]]) for edit in NO_CHANGES}) == 1


def test_what_cannot_be_compared_is_listed(taken):
    assert taken[0].not_compared == [
        "HERE: a folder counts by its name",
        "HF_TOKEN: a credential does not count",
        "rules.LOCK: a lock counts by its class",
        "rules.SEEN: a Connection counts by its class",
    ]


def recipe_of(function):
    taken = fingerprint.take(function, os.path.abspath("out"))
    return Recipe(taken.name, parts=taken.parts, not_compared=taken.not_compared)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "plainword"),
        ("DB_PASS", "plainword"),
        ("salt", "plainword"),
        ("PIN", "471147"),
        ("DATABASE", "postgres://me:plainword@db/x"),
        ("OPAQUE", "sk3live9Zq8w"),
        ("HARMLESS", "of_the_job_file"),
    ],
)
def test_a_secret_is_neither_shown_nor_stored(monkeypatch, name, value):
    monkeypatch.setenv(name, value), monkeypatch.setenv("CURATOR_CLUSTER_SECRET_NAMES", "HARMLESS")
    namespace = {
        "__name__": "__main__",
        "os": os,
        name: value,
        "options": {"copy": value} if name.isupper() and "_T" in name else {},
    }
    exec(f"def f(source, target): return os.environ[{name!r}], {name}, options", namespace)
    assert value not in json.dumps(records.to_json(recipe_of(namespace["f"])))


def holding(value):
    return lambda source, target: value


LIBRARY_VALUES = {
    "NumPy": ("np.arange(99.0).reshape(9, 11).T", "np.arange(1, 100.0).reshape(9, 11).T"),
    "pandas": ("pd.DataFrame({'a': [1, 2], 'b': ['x', 'y']})", "pd.DataFrame({'a': [1, 2], 'b': ['x', 'z']})"),
    "a Counter": ("collections.Counter('aab')", "collections.Counter('abb')"),
    "a defaultdict": ("collections.defaultdict(list, a=[1])", "collections.defaultdict(set, a=[1])"),
    "a date": ("datetime.date(2026, 1, 1)", "datetime.date(2026, 1, 2)"),
    "a bound method": ("re.compile('a').search", "re.compile('b').search"),
    "a method of a set": ("{'a', 'b'}.__contains__", "{'a', 'c'}.__contains__"),
    "a getter": ("operator.itemgetter('text')", "operator.itemgetter('body')"),
    "a library's function": ("json.loads", "json.dumps"),
    "two of one name": ("xml.dom.minidom.parse", "xml.etree.ElementTree.parse"),
    "a number's type": ("1", "1.0"),
    "the order of rules": ("{'a': 'b', 'b': 'c'}", "{'b': 'c', 'a': 'b'}"),
    "a list that holds itself": ("(x := [1], x.append(x))", "(x := [2], x.append(x))"),
    "a model of pydantic": ("pydantic.create_model('M', n=(int, 1))", "pydantic.create_model('M', n=(int, 2))"),
    "a tokenizer's setting": ("{'eos_token': '</s>'}", "{'eos_token': '<eos>'}"),
}


@pytest.mark.parametrize(("one", "other"), LIBRARY_VALUES.values(), ids=LIBRARY_VALUES)
def test_a_librarys_values_count_by_their_content(one, other):
    namespace = {"__name__": "__main__"}
    exec("import collections, datetime, json, operator, re, pydantic, numpy as np, pandas as pd", namespace)
    exec("import xml.dom.minidom, xml.etree.ElementTree", namespace)
    first, same, changed = (recipe_of(holding(eval(words, namespace))) for words in (one, one, other))
    assert (change(first, same), bool(change(first, changed))) == (None, True)


def test_a_librarys_own_object_counts_by_name_whatever_state_it_is_in():
    from random import choice

    first = recipe_of(holding(choice))
    choice("ab")
    assert change(first, recipe_of(holding(choice))) is None


def test_a_library_counts_by_name_and_its_version_is_recorded(monkeypatch):
    import numpy as np

    first = recipe_of(function := lambda source, target: np.save(target, np.loadtxt(source)))
    monkeypatch.setattr(np, "__version__", "99")
    assert (change(first, recipe_of(function)), fingerprint.take(function, "/out").libraries) == (None, {"numpy": "99"})


@pytest.mark.parametrize(
    ("environment", "definition"),
    [
        ("torch", "import torch\ntorch.manual_seed(setting)\nheld = torch.nn.Linear(30, 4).to(torch.bfloat16)"),
        (None, "import attrs\n@attrs.frozen\nclass Config:\n    size: int\nheld = Config(setting)"),
    ],
    ids=["PyTorch", "attrs"],
)
def test_objects_whose_pickle_or_class_differs_in_each_process(environment, definition):
    program = f"import sys\nsetting = int(sys.argv[1])\n{definition}\nfrom curator_cluster.shards import fingerprint\n"
    program += "print(fingerprint.take(lambda: held, '/out').parts)"
    python = environments.build(environment) / "python" if environment else sys.executable
    first, same, changed = (subprocess.check_output([python, "-c", program, setting]) for setting in "112")
    assert first == same != changed


def test_the_cells_of_a_notebook_count_as_they_were_last_run(tmp_path):
    cells = [
        "import os\nLIMIT = 20\ndef keep(text):\n    return len(os.fspath(text)) > LIMIT",
        "def clean(source, target):\n    target.write_text(str(keep(source)))",
        "take()",
        "x = 1\n\ndef keep(text):\n    # run again, in a cell of its own\n    return len(os.fspath(text)) > LIMIT",
        "take()",
        "LIMIT = 40",
        "take()",
    ]
    program = f"""
        from IPython.core.interactiveshell import InteractiveShell
        from curator_cluster.shards import fingerprint
        shell = InteractiveShell.instance()
        shell.user_ns["take"] = lambda: print(fingerprint.take(shell.user_ns["clean"], "/out").parts)
        for cell in {cells!r}:
            shell.run_cell(cell).raise_error()
    """
    words = [sys.executable, "-c", textwrap.dedent(program)]
    first, again, changed = subprocess.check_output(words, env={"HOME": str(tmp_path)}, text=True).splitlines()
    assert first == again != changed

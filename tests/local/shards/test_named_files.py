"""A file that a function reads by its name counts by its content, and one that it writes does not."""

import json
import subprocess
import sys

import pytest

from support import environments

PREAMBLE = """
import argparse, functools, gzip, json, os
from pathlib import Path
NAME, FOLDER = "data/words.txt", "data"
HERE = Path(__file__).absolute().parent
args = argparse.Namespace(blocklist=NAME)
config = {"blocklist": NAME}
def words_in(path):
    with open(path, encoding="utf-8") as file:
        return set(file)
def note(path, line):
    with open(path, "a") as file:
        file.write(line)
class Blocklist:
    def __init__(self, where):
        self.where = where
    def __contains__(self, word):
        return word in Path(self.where).read_text()
"""
READS = [
    "open('data/words.txt')",
    "open(NAME, 'rb')",
    "open(file=NAME)",
    "gzip.open(NAME, mode='rt')",
    "Path(NAME).read_text()",
    "Path(FOLDER, 'words.txt').resolve().open()",
    "(HERE / 'data' / 'words.txt').read_bytes()",
    "Path(__file__).with_name('data').joinpath('words.txt').read_text()",
    "open(os.path.join(os.path.dirname(__file__), FOLDER, 'words.txt'))",
    "open(f'{FOLDER}/words.txt')",
    "open(FOLDER + '/words.txt')",
    "open(os.environ['BLOCKLIST'])",
    "open(os.getenv('NOT_SET', NAME))",
    "pandas.read_csv(NAME, usecols=['word', source], skiprows=1)",
    "json.load(open(NAME))",
    "fasttext.load_model(str(HERE / NAME))",
    "AutoTokenizer.from_pretrained(FOLDER)",
    "words_in(NAME)",
    "words_in(path=NAME)",
    "'word' in Blocklist(NAME)",
    "path = NAME; open(path)",
    "[open(NAME) for _ in source]",
    "words_in(NAME), note('log.txt', 'done')",
]
READS_OF_HELD_VALUES = ["open(args.blocklist)", "open(config['blocklist'])", "open(config.get('blocklist'))"]
OTHERS = [
    "open(NAME, 'a')",
    "open(NAME, mode='w'), open(NAME)",
    "note(NAME, 'done')",
    "Path(NAME).write_text(Path(NAME).read_text())",
    "urlretrieve(source, NAME), fasttext.load_model(NAME)",
    "print(NAME)",
    "load_from_disk(FOLDER)",
    "open('data/hf_token')",
    "open('/proc/uptime'), open(source), open(''), open('a\\0b')",
]
# Prints the cases whose fingerprint changes with the files in data/.
TAKE = """
import json, pathlib, sys
from curator_cluster.shards import fingerprint
preamble, cases, is_late = json.load(sys.stdin)
sys.path.insert(0, "")
functions = {}
for number, case in enumerate(cases):
    pathlib.Path(f"case_{number}.py").write_text(f"{preamble}\\ndef clean(source, target):\\n    {case}\\n")
    if is_late:
        exec(f"def function(*paths): import case_{number} as rules; rules.clean(*paths)")
    else:
        function = __import__("importlib").invalidate_caches() or __import__(f"case_{number}").clean
    functions[case] = function
__import__("importlib").invalidate_caches()
def take(words):
    for name in ("words.txt", "hf_token"):
        pathlib.Path("data", name).write_text(words)
    return {case: fingerprint.take(function, "/out").parts for case, function in functions.items()}
first, same, edited = map(take, ["casino", "casino", "poker!"])
assert first == same
print(json.dumps([case for case in cases if first[case] != edited[case]]))
"""


@pytest.fixture(params=["this Python", "3.10", "3.15"])
def python(request):
    return sys.executable if request.param == "this Python" else environments.python(request.param)


@pytest.mark.parametrize("is_late", [False, True], ids=["imported", "imported inside the function"])
def test_a_file_that_is_read_counts_and_no_other(python, is_late, tmp_path):
    (tmp_path / "data").mkdir()
    reads = READS if is_late else READS + READS_OF_HELD_VALUES
    done = subprocess.run(
        [python, "-B", "-c", TAKE],
        input=json.dumps([PREAMBLE, reads + OTHERS, is_late]),
        env={"PYTHONPATH": str(environments.ROOT), "BLOCKLIST": "data/words.txt"},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert json.loads(done.stdout) == reads


def test_any_function_of_the_standard_library_can_be_read(python):
    program = """
import pathlib, sys, sysconfig
from curator_cluster.shards.fingerprint import bytecode, named_files
count = 0
for name in ("argparse", "tarfile", "typing", "dataclasses", "asyncio/base_events", "logging/handlers", "traceback"):
    file = pathlib.Path(sysconfig.get_path("stdlib"), f"{name}.py")
    scopes, files = bytecode.read(compile(file.read_bytes(), name, "exec")).scopes, named_files.NamedFiles()
    files.add_code(scopes, str(file))
    count += sum(len(scope.calls) for scope in scopes) + len(files.read())
print(count)
"""
    assert (
        int(subprocess.check_output([python, "-B", "-c", program], env={"PYTHONPATH": str(environments.ROOT)})) > 3000
    )

"""Random histories over a chain of three calls of `map_shards`, on real files and a real cluster, against a model.

After each step the outputs equal a first run's, or the call has refused for a reason that the manual gives, and no
shard has run that need not. A kill is simulated: from a random write on, the script can write nothing. test_shards.py
has real ones. MODEL_SEEDS=200 runs more histories.
"""

import contextlib
import functools
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from distributed import Client

import curator_cluster as cc
from curator_cluster.shards import folder, plan, publishing, survey, upstream
from curator_cluster.shards.record import Recipe
from curator_cluster.shards.storage import Storage
from support.sharding import cluster, shards_command
from support.stores import variables_for

SEEDS, STEPS = range(int(os.environ.get("MODEL_SEEDS", 4))), 30
NAMES = ["a.txt", "b.txt", "c.txt", "d.txt", "e.txt", "de/a.txt", "de/f.txt"]
FOLDERS = ["raw", "filtered", "marked", "counted"]


def files_of(stage, setting, name, text):
    """Each stage's function. Many edits leave its bytes as they were."""
    if stage == 0:  # it writes a sidecar too, or nothing
        kept = " ".join(word for word in text.split() if len(word) >= setting)
        return {name: kept, f"{name}.idx": str(len(kept))} if kept else {}
    return {name: text.replace("x" * setting, "*") if stage == 1 else str(len(text) // setting)}


def work(source, target, stage, setting, notes):
    name = "/".join(source.parts[source.parts.index(FOLDERS[stage]) + 1 :])
    with open(f"{notes}/starts", "a") as log:
        log.write(f"{name}\n")
    assert f"{stage}:{name}" not in Path(f"{notes}/failing").read_text().split()
    for file, text in files_of(stage, setting, target.name, source.read_text()).items():
        target.with_name(file).write_text(text)
    return {"shards": 1}


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(write):
    left = [write]

    def mortal(function):
        def call(*arguments, **options):
            if "_keep_beating" not in threading.current_thread().name:
                left[0] -= function.__name__ != "remove_folder"  # which only tidies up
                if left[0] < 0:
                    raise Killed
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("create", "move", "move_with_ending", "remove", "remove_folder"):
            patch.setattr(Storage, name, mortal(getattr(Storage, name)))
        yield


class History:
    """On a disk. Every access to the project's files is among the first methods."""

    def __init__(self, seed, client, home):
        self.dice, self.client, self.notes = random.Random(seed), client, home
        self.project, self.steps = self.place("project"), []
        self.settings, self.versions, self.failing = [2, 2, 2], [0, 0, 0], set()
        self.made = [{}, {}, {}]  # for each stage: what each current output was made from
        self.has_takedown = False
        for name in NAMES[:4]:
            self.write(name)

    def place(self, name):
        return f"{self.notes}/{name}"

    def folder(self, index):
        return f"{self.project}/{FOLDERS[index]}"

    def on_disk(self, index):
        top = Path(self.folder(index))
        paths = [path for path in top.rglob("*") if path.is_file() and ".shards" not in path.parts]
        return {str(path.relative_to(top)): path.read_text() for path in paths}

    def put(self, path, text, keeps_time=False):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        status = keeps_time and os.stat(path)
        Path(path).write_text(text)
        if status:
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def delete(self, path):
        os.remove(path)

    def touch(self):
        os.utime(self.some_input()[0], (self.dice.randrange(10**9),) * 2)

    def copy_from(self, old, removes):
        shutil.copytree(old, self.project, copy_function=shutil.copyfile)
        if removes:
            shutil.rmtree(old)

    def first_run(self, stage):
        inputs = [(name, text) for name, text in self.on_disk(stage).items() if (stage, name) not in self.failing]
        return dict(file for one in inputs for file in files_of(stage, self.settings[stage], *one).items())

    def origins(self, stage):
        return {name: (text, self.settings[stage], self.versions[stage]) for name, text in self.on_disk(stage).items()}

    def call(self, stage, pattern="", **options):
        function = functools.partial(work, stage=stage, setting=self.settings[stage], notes=str(self.notes))
        inputs, output = f"{self.folder(stage)}/{pattern}", self.folder(stage + 1)
        options = {"retries": 0, "max_failed": 99, "client": self.client, **options}
        return cc.map_shards(function, inputs, output, self.versions[stage], **options)

    @contextlib.contextmanager
    def watching(self, stage):
        """No shard may start that is current, and none twice."""
        (self.notes / "failing").write_text(" ".join(f"{stage}:{name}" for stage, name in self.failing))
        (self.notes / "starts").write_text("")
        current = {name for name, origin in self.origins(stage).items() if self.made[stage].get(name) == origin}
        self.failing -= {(stage, name) for name in current}  # a fault in a shard that does not run goes unseen
        started = []
        yield started
        started += (self.notes / "starts").read_text().split()
        assert not current & set(started), f"needless shards in stage {stage}"
        for name in started:
            self.made[stage].pop(name, None)

    def note_made(self, stage, names):
        origins = self.origins(stage)
        self.made[stage].update({name: origins[name] for name in names if (stage, name) not in self.failing})

    def run_stage(self, stage):
        options = {}
        if stage == 0 and self.has_takedown:
            before, self.has_takedown = self.on_disk(1), False
            if {name.removesuffix(".idx") for name in before} - self.on_disk(0).keys():
                with pytest.raises(cc.Problem, match="gone"):
                    self.call(0)
                assert self.on_disk(1) == before
            options["orphans"] = "remove"
        with self.watching(stage) as started:
            foreseen = self.call(stage, dry_run=True, **options).todo
            result = self.call(stage, **options)
        assert sorted(started) == sorted(one.name for one in foreseen)
        self.made[stage] = {name: origin for name, origin in self.made[stage].items() if name in self.on_disk(stage)}
        self.note_made(stage, started)
        assert self.on_disk(stage + 1) == self.first_run(stage), f"wrong outputs in stage {stage}"
        assert {*map(str, result.outputs)} == {f"{self.folder(stage + 1)}/{name}" for name in self.on_disk(stage + 1)}
        shown = shards_command(self.folder(stage + 1))
        assert (shown["done"], shown["outdated"]) == (result.counters.get("shards", 0), 0)

    def check_next_stage_is_not_misled(self, stage, before):
        """It refuses, unless its inputs are all that a finished call has left."""
        if stage < 2:
            with contextlib.suppress(cc.Problem):
                self.call(stage + 1, dry_run=True)
                assert self.on_disk(stage + 1) in (before, self.first_run(stage)), "half a corpus is taken as input"

    # The steps

    def write(self, name):
        words = (self.dice.choice("xy") * self.dice.randint(1, 3) for _ in range(3))
        self.put(f"{self.folder(0)}/{name}", " ".join(words))

    def some_input(self):
        name, text = self.dice.choice(sorted(self.on_disk(0).items()))
        return f"{self.folder(0)}/{name}", text

    def add_or_replace(self):
        self.write(self.dice.choice(NAMES))

    def edit_in_place(self):
        path, text = self.some_input()
        self.put(path, text.translate(str.maketrans("xy", "yx")), keeps_time=True)

    def remove(self):
        if len(self.on_disk(0)) > 1:
            self.delete(self.some_input()[0])
            self.has_takedown = True

    def copy(self):
        old, self.project = self.project, self.place(f"copy-{len(self.steps)}/project")
        self.copy_from(old, removes=self.dice.random() < 0.5)

    def edit_function(self):
        self.settings[stage := self.dice.randrange(3)] = self.dice.randint(1, 3)
        return stage

    def raise_version(self):
        self.versions[stage := self.dice.randrange(3)] += 1
        return stage

    def damage_output(self):
        stage = self.dice.randrange(3)
        if names := sorted(self.on_disk(stage + 1)):
            path = f"{self.folder(stage + 1)}/{(name := self.dice.choice(names))}"
            self.delete(path) if self.dice.random() < 0.5 else self.put(path, "cut" * 9)
            self.made[stage].pop(name if stage else name.removesuffix(".idx"), None)

    def fail(self):
        stage = self.raise_version()
        self.failing = {(stage, name) for name in self.dice.sample(NAMES, 2)}

    def mend(self):
        self.failing = set()

    def kill(self):
        self.mend(), self.run_all()
        stage = self.dice.choice([self.raise_version, self.edit_function, lambda: self.add_or_replace() or 0])()
        before = self.on_disk(stage + 1)
        with self.watching(stage), killed_at(self.dice.randrange(3, 22)):
            self.call(stage)
        self.wait_for_workers(stage)
        self.check_next_stage_is_not_misled(stage, before)

    def kill_a_new_shard_at_each_write(self):
        """Chance seldom finds the one write between a new file and its record."""
        self.run_all()
        for write in range(3, 12):
            self.write(f"new-{write}.txt")
            with self.watching(0), killed_at(write):
                self.call(0)
            self.wait_for_workers(0)
            self.run_all()

    def wait_for_workers(self, stage):
        """The tasks of a killed script are still running."""
        self.client.gather([self.client.submit(int, workers=[one], pure=False) for one in self.client.nthreads()])
        for name in (self.notes / "starts").read_text().split():
            self.made[stage].pop(name, None)

    def sample(self):
        stage = self.edit_function()
        before, lacked_none = self.on_disk(stage + 1), not self.failing
        with self.watching(stage) as started:
            self.call(stage, limit=1)
        self.note_made(stage, started)
        if lacked_none:
            self.check_next_stage_is_not_misled(stage, before)

    def two_at_once(self):
        self.versions[0] += 1
        patterns = self.dice.choice([["**/[ab].txt", "**/[c-z].txt"], ["**/*.txt", "**/[a-d].txt"]])
        with self.watching(0) as started, ThreadPoolExecutor() as threads:
            errors = [call.exception() for call in [threads.submit(self.call, 0, one) for one in patterns]]
        reasons = ("there are no inputs", *["another run"] * ("*.txt" in patterns[0]))
        assert all(error is None or str(error).startswith(reasons) for error in errors), errors
        assert self.failing or len(started) == len(set(started))
        self.note_made(0, started)

    def run_all(self):
        for stage in range(3):
            self.run_stage(stage)

    def play(self, steps=STEPS):
        edits = [self.add_or_replace, self.edit_in_place, self.remove, self.touch, self.copy, self.edit_function]
        upsets = [self.raise_version, self.damage_output, self.fail, self.mend, self.sample, self.two_at_once]
        self.run_all()
        for _ in range(steps):
            step = self.dice.choice([*edits, *upsets, self.kill, self.kill])
            self.steps.append(step.__name__)
            print("step:", step.__name__)
            step()
            self.run_all()


class HistoryInBucket(History):
    def __init__(self, seed, client, home, bucket):
        self.bucket = bucket
        super().__init__(seed, client, home)

    def place(self, name):
        return self.bucket / name

    def on_disk(self, index):
        top = self.folder(index).removeprefix("s3://")
        keys = [key for key in self.bucket.fs.find(top) if "/.shards/" not in key]
        return {key[len(top) + 1 :]: self.bucket.fs.cat_file(key).decode() for key in keys}

    def put(self, path, text, keeps_time=False):
        self.bucket.fs.pipe_file(path, text.encode())

    def delete(self, path):
        self.bucket.fs.rm_file(path)

    def touch(self):
        """The same bytes under another ETag."""
        path, text = self.some_input()
        with self.bucket.fs.open(path, "wb", autocommit=False) as file:
            file.write(text.encode())
        file.commit()

    def copy_from(self, old, removes):
        for key in self.bucket.fs.find(old):
            self.bucket.fs.cp_file(key, f"s3://{key}".replace(old, self.project))
            if removes:
                self.delete(key)


@pytest.fixture(scope="module")
def threads_client():
    with cluster(n_workers=2, threads_per_worker=1, processes=False) as made, Client(made) as client:
        yield client


@pytest.mark.parametrize("seed", SEEDS)
def test_after_any_history_the_outputs_are_a_first_runs_and_no_shard_has_run_in_vain(threads_client, tmp_path, seed):
    History(seed, threads_client, tmp_path).play()


def test_a_kill_at_any_write_of_a_new_shard_is_mended(threads_client, tmp_path):
    History(0, threads_client, tmp_path).kill_a_new_shard_at_each_write()


@pytest.mark.waits
@pytest.mark.parametrize("seed", SEEDS if "MODEL_SEEDS" in os.environ else [4])  # kills, copies and takedowns
def test_the_same_holds_in_a_bucket(tmp_path, monkeypatch, bucket, seed):
    for name, value in variables_for(bucket.proxy.url).items():
        monkeypatch.setenv(name, value)
    with cluster(n_workers=1, threads_per_worker=2, processes=False) as made, Client(made) as client:
        HistoryInBucket(seed, client, tmp_path, bucket).play(steps=12)


def without_intent(publish):
    def broken(self, finished):
        with pytest.MonkeyPatch.context() as patch:
            add = self.state.add
            patch.setattr(self.state, "add", lambda changed, **_: add([one for one in changed if one.recipe]))
            publish(self, finished)

    return broken


BROKEN_RULES = {
    "size and time decide": (plan, "has_same_input", lambda shard, record, _: shard.stamp[0] == record.stamp[0]),
    "no digest is taken": (plan, "needs_digest", lambda *_: False),
    "functions are not compared": (Recipe, "has_same_function", lambda *_: True),
    "outputs are not looked at": (survey, "is_damaged", lambda *_: False),
    "nothing is withdrawn": (publishing.Publisher, "_withdraw_file", lambda *_: None),
    "a withdrawal stops at one stage": (folder.OutputFolders, "was_withdrawn", lambda *_: False),
    "an orphan is passed over": (plan, "_decide_on_orphans", lambda *_: None),
    "any folder is taken as input": (upstream, "check", lambda *_: []),
    "a file appears before its record": (publishing.Publisher, "publish", without_intent(publishing.Publisher.publish)),
}


@pytest.mark.parametrize(("owner", "name", "broken"), BROKEN_RULES.values(), ids=BROKEN_RULES)
def test_the_model_catches_a_rule_that_is_broken_on_purpose(threads_client, tmp_path, monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises((AssertionError, cc.Problem, pytest.fail.Exception)):
        if name == "publish":
            History(0, threads_client, tmp_path / "killed").kill_a_new_shard_at_each_write()
        for seed in range(20):
            History(seed, threads_client, tmp_path / str(seed)).play()

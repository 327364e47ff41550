"""`map_shards` itself: the steps of one call, in order."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from distributed import Client

from curator_cluster import text
from curator_cluster.engines.registry import RAY
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.job import INSIDE, Attempt
from curator_cluster.plan import environment
from curator_cluster.protocol.work import Shards, ShardsState
from curator_cluster.render import task_text
from curator_cluster.settings.variables import SUBMITTED_IN
from curator_cluster.shards import arguments, error_file, fingerprint, migration, survey, upstream, work_folders
from curator_cluster.shards import plan as planning
from curator_cluster.shards.arguments import Time
from curator_cluster.shards.claims import Claim, Owner
from curator_cluster.shards.collisions import Names
from curator_cluster.shards.counts import Counts
from curator_cluster.shards.dispatch import digests, sending, stores
from curator_cluster.shards.dispatch.cluster import Cluster
from curator_cluster.shards.dispatch.in_flight import Job
from curator_cluster.shards.display import Display
from curator_cluster.shards.folder import OutputFolders
from curator_cluster.shards.listing import Listing, Location
from curator_cluster.shards.plan import Choices, Facts, Identity, Plan, Shard
from curator_cluster.shards.publishing import Publisher
from curator_cluster.shards.recipes import Comparison
from curator_cluster.shards.record import Recipe, Run
from curator_cluster.shards.result import ShardResult, ShardsFailed
from curator_cluster.shards.run import Execution
from curator_cluster.shards.state import State
from curator_cluster.shards.storage import Storage, problem_of
from curator_cluster.shards.time_limit import TimeLimit
from curator_cluster.shards.worker.locations import is_inside, is_url, relative, resolve
from curator_cluster.shards.worker.store import Store


def map_shards(
    function: Callable[..., object],
    inputs: Location | Iterable[Location],
    output: Location,
    version: object = None,
    suffix: str | None = None,
    retries: int = 2,
    timeout: Time = None,
    max_failed: float = 0,
    *,
    client: Client | None = None,
    side: Mapping[str, Location] | None = None,
    orphans: str | None = None,
    redo_limit: Time = "1h",
    accept: str | bool | None = None,
    limit: int | None = None,
    dry_run: bool = False,
    state: Location | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> ShardResult:
    """Call `function(source, target)` on the workers for each input whose output is missing or out of date.

    When it returns, `output` holds for these inputs what a first run of the current function would have written, except
    the shards in the result's `failed` and `todo`. Where that would cost too much, or your intent is unclear, it raises
    `Problem` before any work.

    The function writes `target` and any files beside it, and may return a mapping of counters. `inputs` is a folder, a
    pattern or a list. An output has its input's name under `output`, with `suffix` in place of its ending. Any of the
    locations may be a URL, such as `s3://bucket/raw`: the function then works on copies in the worker's scratch folder.

    version: change it, and every shard is done again at any cost.
    retries, timeout, max_failed: a shard that raises, hangs or kills its worker is tried `retries` more times, and then
        set aside. Past `max_failed` of those, this raises `ShardsFailed`.
    client: by default the current one, else that of the job around the script.
    side: with {"dropped": "audit"}, the function also gets `dropped=Path`, which is published under `audit`.
    orphans: "keep" or "remove" an output whose input is gone.
    redo_limit: the most past work, in the workers' time, that a changed function redoes unasked. None allows any.
    accept: the code that such a refusal prints, to keep the outputs across that change. True never compares functions.
    limit: do at most this many shards.
    dry_run: say what would be done and why. It needs no cluster, and changes nothing.
    state: the folder that remembers what was done, instead of OUTPUT/.shards.
    storage_options: for fsspec. With URLs of several kinds, by scheme or bucket: {"s3": {...}, "gs://raw": {...}}.

    At the warning of a time limit, it lets the running shards finish and ends the script, so that the job is requeued.
    """
    time_limit = TimeLimit()
    with error_file.reporting_errors(), time_limit.taking_warning(), contextlib.ExitStack() as stack:
        storage = Storage(storage_options)
        layout = arguments.layout_of(storage, output, side, state)
        arguments.check_function(function, layout)
        arguments.check_others(suffix, accept)
        choices = arguments.choices_of(orphans, redo_limit, limit, max_failed)
        tries, seconds = arguments.count("retries", retries) + 1, arguments.seconds("timeout", timeout, 0.001)

        listing = Listing(layout, inputs, suffix)
        taken = fingerprint.take(function, layout.output, storage.access.secrets)
        sides = {key: layout.name_of(folder) for key, folder in layout.sides.items()}
        recipe = Recipe(taken.name, None if version is None else str(version), sides, taken.parts, taken.not_compared)
        call = Call(listing, recipe, choices, accept or False, time_limit)
        try:
            call.read()
            if dry_run:
                return call.rehearse()
            setup = stores.setup_of(call.id, layout, listing.shards.values(), is_writing=True)
            job = Job(taken.name, sending.Sender(function, taken).code_for, layout, tries, seconds, setup)
            return call.run(client or _current_client(stack), job, taken.libraries)
        except OSError as error:
            raise problem_of(error) or Problem(
                f"map_shards cannot go on in {layout.output} ({error}): fix that, and run it again."
            ) from error


class Call:
    def __init__(
        self, listing: Listing, recipe: Recipe, choices: Choices, accept: bool | str, limit: TimeLimit
    ) -> None:
        self.listing, self.recipe, self.choices, self.accept, self.limit = listing, recipe, choices, accept, limit
        self.layout = layout = listing.layout
        self.storage = layout.storage
        self.id, self.owner = secrets.token_hex(6), Owner.we()
        self.state, self.others = State(self.storage, layout.state), OutputFolders(self.storage, layout.state)
        self.display = Display(Shards(recipe.function, text.short(layout.output, 1000)))
        self._identities: dict[str, Identity | None] = {}

    def read(self) -> None:
        """The state, the inputs, and the states of the calls that wrote those."""
        layout, state, listing = self.layout, self.state, self.listing
        if self.storage.has_urls:
            self._ask_stores()
        self.is_migrating = migration.read_into(state, layout, self.recipe)  # first: another run may be moving it
        state.read()
        self._check_state_is_ours()
        names = functools.cache(
            lambda: {record.source: name for name, record in state.records.items() if record.recipe}
        )
        listing.find(lambda source: names().get(source, ""))
        folders = self.others.around({*listing.folders, *map(self.storage.real_path, listing.roots)})
        remarks = [remark for folder in folders for remark in upstream.check(folder, listing)]
        if not listing.shards and not upstream.has_emptied(folders, listing):
            raise BadInput(f"there are no inputs: {listing.why_empty}.")
        if listing.left_out:
            names_of = f"{text.count(len(listing.left_out), 'input')} whose name begins with . or _"
            remarks.append(f"left out {names_of}, such as {text.short(listing.left_out[0], 300)}")
        for remark in remarks:
            self.display.say(remark)
        if self.is_migrating:
            for record in migration.unrecorded(layout, listing.shards.keys() - state.records.keys()):
                state.keep(record)

    def _ask_stores(self) -> None:
        """Runs the slow listings side by side. The state is read first, or a new output would look missing."""
        access = self.storage.access
        stores = [access.store_of(root) for root in sorted(access.roots)]

        def read_own() -> None:
            self.state.read()
            self.storage.list_ahead(self.layout.destinations, at_any_depth=True)

        self.storage.each(lambda ask: ask(), [self.listing.list_ahead, read_own])
        self.storage.each(Store.require_bucket, stores)

    def _check_state_is_ours(self) -> None:
        if latest := self.state.latest:
            output = resolve(self.layout.state, latest.output)
            if output != self.layout.output and self.storage.exists(output):
                raise BadInput(f"the state {self.layout.state} is that of {output}: give each output its own.")

    def rehearse(self) -> ShardResult:
        def read_here(shards: Sequence[Shard]) -> Mapping[str, Identity | None]:
            identities = self.storage.each(self.storage.identify, [shard.path for shard in shards])
            return dict(zip((shard.name for shard in shards), identities, strict=True))

        plan, _ = self._decide(read_here)
        counts = self._counts(plan)
        counts.say_plan(is_dry=True)
        result = counts.complete(self.state.records)
        if result.todo:
            time = "an unknown time" if result.seconds is None else f"about {text.duration(result.seconds)}"
            accept = f'; accept="{plan.accept_code}" would keep the outputs' if plan.accept_code else ""
            self.display.say(f"a dry run: the workers would take {time} in all{accept}")
        return result

    def run(self, client: Client, job: Job, libraries: dict[str, str]) -> ShardResult:
        cluster, claim = Cluster(client, self.id), Claim(self.layout, self.id, self.listing.shards)
        self.display.connect(client)

        def read_on_workers(shards: Sequence[Shard]) -> Mapping[str, Identity | None]:
            return digests.take(cluster, shards, self.layout, lambda: TimeLimit.is_near)

        claim.refuse_if_taken()
        plan, names = self._decide(read_on_workers)
        counts, ending = None, ShardsState.FAILED
        try:
            with contextlib.ExitStack() as stack:
                if is_needed := self._has_changes(plan):
                    stack.enter_context(self.limit.delaying_sigterm())
                    self._enter(claim, stack)
                    if self.state.read():  # another run has written meanwhile
                        self.storage.list_again(self.layout.destinations)
                        plan, names = self._decide(read_on_workers)
                counts = self._counts(plan)
                counts.say_plan(is_dry=False)
                if is_needed:
                    publisher = Publisher(self.layout, self.state, names, self._describe(libraries))
                    self._execute(Execution(plan, publisher, claim, counts, self.limit), cluster, job)
            result = counts.complete(self.state.records)
            if len(result.failed) > self.choices.max_failed:
                raise ShardsFailed(result, self.choices.max_failed)
            counts.show()
            ending = ShardsState.OUT_OF_TIME if counts.progress.left else ShardsState.FINISHED
        finally:
            if counts and ending is not ShardsState.OUT_OF_TIME:
                counts.end(ShardsState.INTERRUPTED if self.limit.terminated else ending)
        done = task_text.shards_done(counts.progress)
        if ending is ShardsState.OUT_OF_TIME:
            self.display.say(f"stopping for the time limit at {done}")
            raise self.limit.stop_script(lambda: counts.end(ending), is_heard=self.display.is_heard_by_job)
        if plan.to_do:
            self.display.say(f"{done}; {result.done:,} done now, in {self.layout.output}")
        return result

    def _decide(self, identify: Callable[[Sequence[Shard]], Mapping[str, Identity | None]]) -> tuple[Plan, Names]:
        state, shards = self.state, self.listing.shards
        records = [(shard, state.records[name]) for name, shard in shards.items() if name in state.records]
        doubtful = [shard for shard, record in records if planning.needs_digest(shard, record)]
        for shard in doubtful if self.storage.has_urls else ():
            if identity := self.others.recorded_identity(shard):
                self._identities[shard.name] = identity
        if unread := [shard for shard in doubtful if shard.name not in self._identities]:
            size = text.size(sum(shard.size for shard in unread))
            self.display.say(f"comparing {text.count(len(unread), 'input')} ({size}) with a new time or place")
            self._identities.update(identify(unread))
        self.comparison = Comparison(self.recipe, state.recipes, state.runs.values(), self.accept)
        facts = Facts(
            output=self.layout.output,
            shards=shards,
            records=state.records,
            damaged={record.name for _, record in records if survey.is_damaged(record, self.layout)},
            whereabouts=survey.whereabouts(self.listing, state, self.others.was_withdrawn),
            identities=self._identities,
            comparison=self.comparison,
            earlier_attempts={
                key for key, run in state.runs.items() if self.owner.is_requeue_of(run.slurm_job, run.restart)
            },
        )
        plan, names = planning.decide(facts, self.choices), Names(self.listing, state.records)
        names.check(plan)
        return plan, names

    def _has_changes(self, plan: Plan) -> bool:
        """A call with nothing to do writes nothing, unless the folder's other outputs must be judged anew."""
        latest = self.state.latest
        if not latest or self.is_migrating or self.comparison.accepted or self.comparison.reason(latest.recipe):
            return True
        has_moved = latest.output != relative(self.layout.output, self.layout.state)
        steps = (plan.to_do, plan.deferred, plan.refreshed, plan.withdrawn, plan.forgotten)
        return any(steps) or has_moved or latest.accepts_any != (self.accept is True)

    def _enter(self, claim: Claim, stack: contextlib.ExitStack) -> None:
        """Makes the folders and the claim, and finds out whether the stores let us publish."""
        try:
            self.layout.make()
            stack.enter_context(claim)
            work_folders.check(self.layout, self.id)
        except ConnectionError:
            raise
        except OSError as error:
            if not is_url(path := str(error.filename)):
                raise BadInput(f"cannot write to {error.filename} ({error.strerror}): choose another output.") from None
            folder = next((one for one in (*self.layout.destinations, self.layout.state) if is_inside(path, one)), path)
            raise BadInput(f"cannot write, copy and delete in {folder}: {error.strerror}.") from None

    def _counts(self, plan: Plan) -> Counts:
        return Counts(plan, self.listing.shards, self.recipe, self.layout, self.display, self.limit)

    def _describe(self, libraries: dict[str, str]) -> Run:
        latest, attempt = self.state.latest, os.environ.get(INSIDE)
        return Run(
            id=self.id,
            recipe=self.recipe.id,
            serial=latest.serial + 1 if latest else 1,
            output=relative(self.layout.output, self.layout.state),
            started=time.time(),
            host=self.owner.host,
            job_id=Attempt(Path(attempt)).read_state().job_id if attempt else self.owner.slurm_job,
            job_dir=os.environ.get(SUBMITTED_IN, os.environ.get("JOB_DIR", "")) if attempt else "",
            slurm_job=self.owner.slurm_job,
            restart=self.owner.restart,
            accepted=self.comparison.accepted,
            accepts_any=self.accept is True,
            libraries=libraries,
        )

    def _execute(self, execution: Execution, cluster: Cluster, job: Job) -> None:
        work_folders.clear(self.layout, self.state, execution.claim)
        execution.prepare()
        if self.is_migrating:
            migration.finish(self.state, self.layout)
        if execution.plan.to_do:
            execution.counts.show(at_once=True)
            execution.work(cluster, job, self.choices.max_failed)
        if execution.claim.is_alone and not self.limit.is_stopping:
            self.state.compact_if_due()


def _current_client(stack: contextlib.ExitStack) -> Client:
    try:
        client = Client.current()
    except ValueError:
        if environment.is_in_ray_job(os.environ):
            raise BadInput(RAY.refusal("map_shards")) from None
        if "DASK_SCHEDULER_ADDRESS" not in os.environ:
            raise BadInput(
                "map_shards needs a Dask cluster: start the script with `curator-cluster run`, or make a Client first. "
                "In a job file, add `cluster: {}`."
            ) from None
        return stack.enter_context(Client(set_as_default=False))
    if client.asynchronous:
        raise BadInput("map_shards waits for its shards, so it needs a Client that is not asynchronous.")
    return client

"""`map_shards` where a store misbehaves or refuses, scratch is short, or a process is killed."""

import hashlib
import os
import random
import signal
import threading
from pathlib import Path

import pytest
from distributed import Client

import curator_cluster as cc
from curator_cluster.errors import BadInput
from curator_cluster.shards import claims
from curator_cluster.shards.dispatch.cluster import pickled
from curator_cluster.shards.worker import store, transfers
from curator_cluster.shards.worker.transfer_server import serve
from support import environments
from support.harness import NOWHERE, PATIENCE, kill_at_once, until
from support.proxy import CUT, HANG_UP
from support.sharding import cluster, run, starts, upper, waiting_for_file
from support.stores import KEY, SECRET, UPPER, on, variables_for

ONE_TRY = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}  # so that botocore leaves the errors to us


def scratch_of(client):
    folders = client.run(lambda dask_worker: dask_worker.local_directory).values()
    return [path for folder in folders for path in Path(folder).glob("shards-*")]


def transfer_processes(client):
    def children():
        import psutil

        return [one.pid for one in psutil.Process().children() if "pickle.loads(program)" in " ".join(one.cmdline())]

    return [pid for some in client.run(children).values() for pid in some]


@pytest.mark.parametrize("seed", range(2))
def test_throttling_server_errors_and_lost_connections_cost_no_shard_a_try(client, bucket, seed):
    dice = random.Random(seed)
    bucket.make()
    bucket.proxy.fault = lambda _: dice.choice([429, 500, 503, CUT, HANG_UP]) if dice.random() < 0.2 else None
    assert run(bucket, retries=0, storage_options=bucket.options | ONE_TRY).done == 6
    assert (bucket.outputs(), starts()) == (UPPER, dict.fromkeys(UPPER, 1))
    assert scratch_of(client) == transfer_processes(client) == []


def test_a_store_that_keeps_failing_ends_the_call_and_sets_no_shard_aside(client, bucket, monkeypatch):
    bucket.make()
    run(bucket)
    monkeypatch.setattr(store, "PATIENCE", 1)
    bucket.proxy.fault = lambda request: 500 if request.method == "COPY" and request.path.endswith("03.txt") else None
    with pytest.raises(cc.Problem, match=r"out/03.txt: the store keeps failing .*InternalError.*try again later"):
        run(bucket, version=2, max_failed=9, storage_options=bucket.options | ONE_TRY)
    bucket.proxy.fault = lambda _: None
    assert run(bucket, version=2).failed == []
    assert bucket.outputs() == UPPER


def refusing(method, status=403):
    return lambda request: status if request.method == method else None


REFUSALS = {
    "no credentials": ({"key": None, "secret": None}, None, "in: there are no valid credentials .*storage_options"),
    "a wrong secret": ({"secret": "a wrong secret"}, None, "access is refused .*SignatureDoesNotMatch"),
    "an unknown key": ({"key": "nobodyskey"}, None, "access is refused .*InvalidAccessKeyId"),
    "expired": ({}, lambda _: 400, "access is refused .*ExpiredToken.* renew them"),
    "no server": ({"endpoint_url": NOWHERE}, None, "the store does not answer .*check its address"),
    "an unknown option": ({"acess_key": "x"}, None, "acess_key.*storage_options"),
    "may not write": ({}, refusing("PUT"), r"cannot write, copy and delete in s3://\w+/out: access is refused"),
    "may not copy": ({}, refusing("COPY"), r"cannot write, copy and delete in s3://\w+/out: access is refused"),
    "may not delete": ({}, refusing("DELETE"), r"cannot write, copy and delete in s3://\w+/out: access is refused"),
    "may only list the inputs": ({}, lambda one: 403 if "/in/" in one.path else None, "cannot go on: .*/in/.*refused"),
}


@pytest.mark.parametrize(("options", "fault", "words"), REFUSALS.values(), ids=REFUSALS)
def test_a_store_that_cannot_be_used_gets_one_clear_error_before_any_work(client, bucket, options, fault, words):
    bucket.make()
    bucket.proxy.fault = fault or bucket.proxy.fault
    with pytest.raises(cc.Problem, match=words) as refusal:
        run(bucket, storage_options=bucket.options | ONE_TRY | options, max_failed=9)
    assert (starts(), str(refusal.value).count("\n")) == ({}, 0)


@on()
def test_a_bucket_that_does_not_exist_is_named_and_not_made(client, bucket):
    bucket.make()
    for inputs, output in ((f"{bucket.url}x/in", bucket / "out"), (bucket / "in", f"{bucket.url}x/out")):
        with pytest.raises(BadInput, match=f"{bucket.url}x: there is no such bucket"):
            cc.map_shards(upper(), inputs, output, storage_options=bucket.options)
    with pytest.raises(BadInput, match=f"there are no inputs: {bucket / 'inn'} has no files"):
        run(bucket, inputs="inn")
    with pytest.raises(BadInput, match=f"{bucket / 'in/77.txt'}: there is no such object"):
        cc.map_shards(upper(), [bucket / "in/00.txt", bucket / "in/77.txt"], "out", storage_options=bucket.options)
    assert (starts(), bucket.outputs(), bucket.fs.exists(f"{bucket.name}x")) == ({}, {}, False)


def test_a_store_whose_listings_lag_is_not_trusted_with_the_state(client, bucket, monkeypatch):
    bucket.make()
    monkeypatch.setattr(claims.Claim, "live_runs", lambda _: set())
    with pytest.raises(BadInput, match="does not list a file that was just written"):
        run(bucket)
    assert (starts(), bucket.everything("out")) == ({}, {})


def test_one_refused_object_is_a_bad_shard_but_credentials_that_expire_set_none_aside(client, bucket):
    bucket.make()
    bucket.proxy.fault = lambda request: 403 if request.path.endswith("/in/00.txt") else None
    (failed,) = run(bucket, retries=0, max_failed=1).failed
    assert failed.cause.startswith(f"PermissionError: {bucket / 'in/00.txt'}: access is refused")
    starts()
    bucket.proxy.fault = lambda request: 400 if "/in/" in request.path and Path("starts").exists() else None
    with pytest.raises(cc.Problem, match=r"the worker \S+ cannot go on: s3://\w+/in/"):
        run(bucket, version=2, retries=0, max_failed=9)
    # A worker that had its input already may still finish, even after the call has raised. The next call clears that.
    assert {f"{index:02}.txt" for index in range(1, 6)} <= bucket.outputs().keys()
    assert bucket.withdrawn() == []


def test_a_public_bucket_with_no_listing_serves_a_list_and_a_user_may_be_allowed_only_a_folder(client, bucket):
    def fault(request):
        is_allowed = "prefix=team/mine/" in request.query if request.method == "LIST" else request.path.count("/") > 1
        return None if is_allowed else 403

    bucket.make()
    bucket.proxy.fault = fault
    inputs = [bucket / f"in/{name}" for name in UPPER]
    assert cc.map_shards(upper(), inputs, bucket / "team/mine/one", storage_options=bucket.options).done == 6
    assert run(bucket, inputs="team/mine/one", output="team/mine/two").done == 6


def test_a_missing_extra_is_named_on_the_scripts_side_and_on_a_workers(box, bucket):
    bucket.make()
    script = box.script(f"""
        import curator_cluster as cc, shutil
        Client()
        cc.map_shards(shutil.copyfile, "{bucket / "in"}", "{bucket / "out"}")
    """)
    for python, who in (("python", "BadInput: s3://"), (environments.OWN_BIN / "python", "cannot go on: s3://")):
        run = box.cli("run", "--workers", 1, "--", python, script, env=variables_for(bucket.proxy.url))
        assert who in run.exits(1).says('install curator-cluster with its extra, as in pip install ".[s3]"').output
    assert bucket.outputs() == {}


@pytest.mark.extras
def test_credentials_reach_no_state_log_record_or_fingerprint(box, bucket):
    bucket.make()
    box.write("../" + (file := f"{box.dir.name}-login"), f"{KEY}\n{SECRET}")
    script = box.script(f"""
        import curator_cluster as cc
        login, words = open("../{file}").read().split("\\n")
        options = {{"key": login, "secret": words, "token": sys.argv[1] or None, "endpoint_url": "{bucket.proxy.url}"}}
        def leak(source, target):
            assert source.stem != "03", f"{{login}} {{words}} {{options}}"
            target.write_text("done")
        places = "{bucket / "in"}", "{bucket / "out"}"
        print(cc.map_shards(leak, *places, retries=0, max_failed=1, storage_options=options))
    """)
    try:
        job = box.cli("run", "--workers", 1, "--", "python", script, "", env=variables_for(NOWHERE) | NO_KEYS).exits(0)
    finally:
        os.remove(box.dir.parent / file)
    box.cli("report").exits(0)
    written = [path.read_bytes() for path in box.dir.rglob("*") if path.is_file()]
    for data in (job.output.encode(), *written, *bucket.everything().values()):
        assert KEY.encode() not in data and SECRET.encode() not in data, data
    assert "done=5" in job.stdout


NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


@on("moto")  # which takes any key
def test_new_credentials_are_no_change_though_the_function_holds_them(client, bucket):
    def holding(options):
        return lambda source, target: target.write_text(str(len(options)))

    bucket.make()
    for done, options in ((6, bucket.options), (0, bucket.options | {"key": "anotherkeyid", "secret": "other words"})):
        assert run(bucket, holding(options), storage_options=options).done == done


def test_the_next_input_comes_and_the_last_output_goes_while_the_function_runs(bucket):
    bucket.make()
    held = {f"on_{name[:2]}": waiting_for_file("release") for name in list(UPPER)[1:]}
    with cluster(n_workers=1, threads_per_worker=1) as made, Client(made) as client:
        (call := threading.Thread(target=run, args=(bucket, upper(on_00="time.sleep(0.2)", **held)))).start()
        try:
            until(lambda: bucket.fs.exists(bucket / "out/00.txt") and bucket.proxy.paths("GET", "in/02.txt"))
            (scratch,) = scratch_of(client)
            until(lambda: {path.name for path in scratch.rglob("*.txt")} == {"01.txt", "02.txt"})
            assert (starts(), len(bucket.proxy.paths("GET", "/in/"))) == ({"00.txt": 1, "01.txt": 1}, 3)
        finally:
            Path("release").touch(), call.join(PATIENCE)
    assert bucket.outputs() == UPPER


def test_shards_pass_through_a_small_scratch_folder_and_one_that_cannot_fit_says_so(bucket, tmpfs):
    def copy(source, target):
        target.write_bytes(source.read_bytes() * (9 if source.stem == "grows" else 1))

    for name, size in {"huge": 30, "grows": 4, **dict.fromkeys("abcde", 8)}.items():
        bucket.put(f"in/{name}.bin", bytes(size * 2**20))
    with cluster(n_workers=1, threads_per_worker=1, local_directory=str(tmpfs("scratch", "20m"))) as made, Client(made):
        result = run(bucket, copy, retries=0, max_failed=2)
    causes = {one.name: one.cause for one in result.failed}
    assert (result.done, causes.keys()) == (5, {"huge.bin", "grows.bin"})
    assert f"{bucket / 'in/huge.bin'} has 30 MiB, and the scratch folder" in causes["huge.bin"]
    assert "No space left on device (the function works in the scratch folder" in causes["grows.bin"]


def test_a_shard_that_kills_its_worker_or_hangs_is_the_only_one_to_be_blamed(bucket):
    bucket.make()
    holding_the_gil = "import ctypes; ctypes.PyDLL(None).sleep(1000)"
    with cluster(n_workers=2, threads_per_worker=1) as made, Client(made) as client:
        result = run(
            bucket, upper(on_02="os.kill(os.getpid(), 9)", on_04=holding_the_gil), retries=0, timeout=5, max_failed=2
        )
        client.wait_for_workers(2, timeout=PATIENCE)
        assert transfer_processes(client) == []
    assert {one.name: one.cause.partition(":")[0] for one in result.failed} == {
        "02.txt": "KilledWorker",
        "04.txt": "TimeoutError",
    }
    assert bucket.outputs() == {name: text for name, text in UPPER.items() if name not in ("02.txt", "04.txt")}


def test_a_slow_store_is_not_the_shards_time_and_a_killed_transfer_process_costs_no_try(client, bucket):
    slow, killed = threading.Event(), []

    def fault(request):
        if request.path.endswith(("in/01.txt", "-0/02.txt")):
            slow.wait(2)
        if request.method == "PUT" and request.path.endswith("04.txt") and not killed:
            killed.extend(transfer_processes(client))
            for pid in killed:
                os.kill(pid, 9)

    bucket.make()
    bucket.proxy.fault = fault
    assert run(bucket, retries=0, timeout=1.5).done == 6
    assert (bucket.outputs(), bool(killed), scratch_of(client)) == (UPPER, True, [])


LARGE = """
    import curator_cluster as cc
    def grow(source, target):
        target.with_suffix(".idx").write_text(source.name)
        target.write_bytes(source.read_bytes() * (7_000_000 if source.stem == "03" else 1))
    if __name__ == "__main__":
        Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        print(cc.map_shards(grow, *sys.argv[1:]))
"""
MOMENTS = {
    "in an upload of several parts": lambda request: "partNumber=2" in request.query,
    "between a shard's files": lambda request: request.method == "COPY" and request.path.endswith("out/02.txt"),
}


@pytest.mark.extras
@on("MinIO", "moto")
@pytest.mark.parametrize("is_moment", MOMENTS.values(), ids=MOMENTS)
def test_after_a_kill_each_object_is_whole_and_the_next_run_finishes_and_aborts_our_uploads(box, bucket, is_moment):
    def fault(request):
        if is_moment(request):
            reached.set(), killed.wait(PATIENCE)
            return HANG_UP
        return None

    def start():
        return box.start("python", script, bucket / "in", bucket / "out", env=variables_for(bucket.proxy.url))

    def digests(files):
        return {name: hashlib.md5(text.encode()).hexdigest() for name, text in files.items() if name[0] != "."}

    bucket.make()
    right = {name: name * (7_000_000 if name == "03.txt" else 1) for name in UPPER}
    right = digests(right | {name.replace("txt", "idx"): name for name in UPPER})
    bucket.fs.call_s3("create_multipart_upload", Bucket=bucket.name, Key="out/a colleague's.bin")
    reached, killed, script, bucket.proxy.fault = threading.Event(), threading.Event(), box.script(LARGE), fault
    first = start()
    assert reached.wait(PATIENCE), first.output
    kill_at_once(box.processes())
    bucket.proxy.fault = lambda _: None
    killed.set(), first.exits(-9)
    assert digests(bucket.outputs()).items() < right.items()
    assert len(bucket.open_uploads()) == 2 or is_moment is MOMENTS["between a shard's files"]
    start().exits(0)
    assert (digests(found := bucket.outputs()), len(found)) == (right, 12)
    assert bucket.open_uploads() == ["out/a colleague's.bin"]


@pytest.mark.extras
def test_at_sigterm_for_every_process_the_running_shard_is_uploaded_and_a_job_names_urls(box, bucket):
    bucket.make()
    script = f"""
        import curator_cluster as cc
        def copy(source, target):
            if source.stem == "02":
                open("holding", "w"), hold()
            target.write_text("whole")
        Client()
        cc.map_shards(copy, "{bucket / "in"}", "{bucket / "out"}")
    """
    job = box.run(script, "--workers", 1, "--grace-period", 100, env=variables_for(bucket.proxy.url))
    until(lambda: (box.dir / "holding").exists() and "2 of 6" in box.cli("status").exits(0).stdout, lambda: job.output)
    assert bucket / "out" in box.cli("status").exits(0).stdout
    assert [bucket / "in/02.txt"] in [task["inputs"] for task in box.cli("tasks", "--json").json()]
    for process in box.processes():
        process.terminate()
    job.says("no more shards start"), box.release(), job.exits(143)
    assert bucket.outputs() == dict.fromkeys(["00.txt", "01.txt", "02.txt"], "whole")
    box.ended("interrupted", 143)


@pytest.fixture
def held(bucket, tmp_path):
    """A worker's transfers, which have downloaded one input ahead."""
    bucket.make("a.txt")
    known = {"options": {bucket.url: bucket.options}, "hidden": [], "work_folders": [], "witnesses": []}
    made = transfers.Transfers({"run": "one", "server": pickled(serve), "stores": known}, tmp_path)
    made.source = {"url": bucket / "in/a.txt", "address": "", "stamp": (5, 1, -1), "is_folder": False}
    made.download_ahead([made.source])
    until(lambda: [path for path in tmp_path.rglob("a.txt") if path.read_text()])
    yield made
    made.close()


@pytest.mark.parametrize(("stamp", "text"), [((5, 1, -1), "a.txt"), ((5, 2, -1), "newer")])
def test_a_copy_that_was_downloaded_ahead_serves_only_the_version_that_was_asked_for(bucket, held, stamp, text):
    bucket.put("in/a.txt", "newer")
    assert Path(held.download(held.source | {"stamp": stamp}).answer.result(PATIENCE)["path"]).read_text() == text


def test_a_worker_whose_script_has_died_gives_up_what_it_has_downloaded_ahead(held):
    held.last_used -= transfers.IDLE
    until(lambda: held.is_closed and not os.path.exists(held.scratch))


def test_ctrl_c_does_not_wait_for_a_store_that_keeps_failing(box, bucket):
    bucket.proxy.fault = lambda _: 503
    script = f"""
        import curator_cluster as cc, shutil
        cc.map_shards(shutil.copyfile, "{bucket / "in"}", "{bucket / "out"}", dry_run=True, storage_options={ONE_TRY})
    """
    call = box.start(environments.OWN_BIN / "python", box.script(script), env=variables_for(bucket.proxy.url))
    until(lambda: len(bucket.proxy.requests) > 2, lambda: call.output)
    call.popen.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in call.exits(-signal.SIGINT).stderr

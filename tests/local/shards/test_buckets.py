"""`map_shards` on real servers of object stores: what it writes, and what a rerun does and asks for."""

import functools
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest
from distributed import Client

import curator_cluster as cc
from curator_cluster.errors import BadInput
from support import environments
from support.harness import require, require_programs, until
from support.sharding import cluster, make, outputs, run, shards_command, starts, upper, waiting_until, withdrawn
from support.stores import UPPER, Bucket, free_port, is_listening, on, variables_for


@on()
def test_a_campaign_of_reruns_is_right_on_each_store(client, bucket):
    names = ["a.txt", "de/a.txt", "b c+%20[ü].txt"]
    bucket.make(*names, "_SUCCESS", ".hidden/x.txt")
    first = run(bucket)
    assert bucket.outputs() == {name: name.upper() for name in names}
    assert (first.done, first.outputs) == (3, sorted(bucket / f"out/{name}" for name in names))
    assert (starts()["a.txt"], run(bucket).skipped, starts()) == (2, 3, {})

    bucket.put("in/a.txt", "x.txt"), bucket.put("in/de/a.txt", "de/a.txt"), bucket.make("new.txt")
    foreseen = run(bucket, dry_run=True).todo
    assert [one.source for one in foreseen] == [bucket / "in/a.txt", bucket / "in/new.txt"]
    assert (run(bucket).done, starts()) == (2, {"a.txt": 1, "new.txt": 1})

    bucket.put("out/new.txt", "cut"), bucket.remove("in/de/a.txt")
    with pytest.raises(BadInput, match=f"1 input that is gone: {bucket / 'in/de/a.txt'}"):
        run(bucket)
    assert run(bucket, orphans="remove").done == 1
    assert bucket.outputs() == {"a.txt": "X.TXT", "new.txt": "NEW.TXT", names[2]: names[2].upper()}
    assert bucket.withdrawn() == ["DE/A.TXT", "cut"]


def with_all_kinds_of_output(source, target, dropped):
    target.mkdir()
    (target / "text").write_text(source.read_text())
    target.with_suffix(".idx").symlink_to(source)
    dropped.write_text(f"{source.parent.name}/{source.name}")


@pytest.mark.parametrize(
    "remote",
    [{"in"}, {"out"}, {"side"}, {"state"}, {"in", "side"}, {"out", "state"}, {"in", "out", "side", "state"}],
    ids=lambda some: "+".join(sorted(some)),
)
def test_paths_and_urls_mix_in_any_way(client, bucket, remote):
    def place(name):
        return bucket / name if name in remote else name

    def files(name):
        return bucket.outputs(name) if name in remote else outputs(name)

    def call(**options):
        places = {"side": {"dropped": place("side")}, "state": place("state"), "storage_options": bucket.options}
        return cc.map_shards(with_all_kinds_of_output, place("in"), place("out"), **places, **options)

    (bucket.make if "in" in remote else make)("en/a.txt", "en/b.txt")
    assert (call().done, call().skipped) == (2, 2)
    (bucket.remove if "in" in remote else os.remove)("in/en/b.txt")
    assert call(orphans="remove", version=2).done == 1
    assert files("out") == {"en/a.txt/text": "en/a.txt", "en/a.idx": "en/a.txt"}
    assert files("side") == {"en/a.txt": "en/a.txt"}
    kept = bucket.everything("state") if "state" in remote else map(str, Path("state").rglob("*"))
    assert {"b.idx.withdrawn", "b.txt.withdrawn", "text.withdrawn"} <= set(map(os.path.basename, kept))


@on("MinIO", "Azurite")
def test_patterns_lists_and_folders_name_outputs_as_they_do_on_a_disk(client, bucket):
    def gather(source, target):
        files = sorted(source.rglob("*.*")) if source.is_dir() else [source]
        target.write_text(" ".join(f"{path.name}={path.read_text()}" for path in files))

    names = ["x/a.txt", "x/deep/b.txt", "y/c.txt", "y/_d.txt", "e.json"]
    bucket.make(*names), make(*names)
    cases = ["in/**/*.txt", "in/*/?.txt", "in/*", "in/*/", "in/y/c.txt", ["in/x", "in/y/c.txt", "in/y/_d.txt"]]
    for index, inputs in enumerate(cases):
        urls = [bucket / one for one in inputs] if isinstance(inputs, list) else bucket / inputs
        cc.map_shards(gather, inputs, f"local-{index}")
        cc.map_shards(gather, urls, f"remote-{index}", storage_options=bucket.options)
        assert outputs(f"remote-{index}") == outputs(f"local-{index}") != {}, inputs
    bucket.put("in/x/deep/b.txt", "X/deep/b.txt")
    again = cc.map_shards(gather, bucket / "in/*", "remote-2", storage_options=bucket.options)
    assert (again.done, again.skipped) == (1, 2)


def test_a_url_may_be_typed_in_many_ways(client, bucket):
    bucket.make("a.txt")
    run(bucket)
    url = bucket / "in"
    ways = [
        f"{url}/",
        Path(url),
        url.replace("s3:", "S3A:"),
        f"{url}/../in",
        [f"\ufeff{url}/a.txt\r\n"],
        [f'"{url}/a.txt"'],
    ]
    for inputs in ways:
        assert cc.map_shards(upper(), inputs, f"{bucket / 'out'}/", storage_options=bucket.options).skipped == 1
    make("b.txt", folder="local")
    assert cc.map_shards(upper(), Path("local").absolute().as_uri(), Path("copy").absolute().as_uri()).done == 1
    assert outputs("copy") == {"b.txt": "B.TXT"}


def test_folder_markers_are_no_inputs_and_a_key_that_no_file_can_have_is_refused(client, servers):
    bucket = Bucket("moto", servers("moto"))  # MinIO takes no such keys
    bucket.make("de/a.txt")
    for key in ("in/", "in/de/", "in/de", "in/empty/"):
        bucket.fs.call_s3("put_object", Bucket=bucket.name, Key=key, Body=b"")
    run(bucket)
    assert bucket.outputs() == {"de/a.txt": "DE/A.TXT"}
    bucket.fs.call_s3("put_object", Bucket=bucket.name, Key="in/de//b.txt", Body=b"b")
    with pytest.raises(BadInput, match="in/de/: no file can have this name"):
        run(bucket)
    bucket.proxy.close()


def test_a_rerun_asks_for_no_single_object_and_writes_nothing(client, bucket):
    names = [f"{folder}/{index}.txt" for folder in "ab" for index in range(30)]
    bucket.make(*names)
    run(bucket)
    assert sorted(bucket.proxy.paths("GET", "/in/")) == sorted(f"/{bucket.name}/in/{name}" for name in names)
    for inputs in (bucket / "in", bucket / "in/*/*.txt", [bucket / f"in/{name}" for name in names]):
        bucket.proxy.requests.clear()
        assert cc.map_shards(upper(), inputs, bucket / "out", storage_options=bucket.options).skipped == 60
        assert {one.method for one in bucket.proxy.requests} <= {"LIST", "HEAD", "GET"}
        assert [one for one in bucket.proxy.requests if one.path.endswith(".txt") and "*" not in one.path] == []
        assert len(bucket.proxy.paths("LIST")) < 25


def test_a_listing_of_several_pages_is_whole(bucket):
    bucket.make(*(f"{index}.txt" for index in range(1050)))
    assert len(run(bucket, dry_run=True).todo) == 1050


def test_a_project_that_is_copied_to_another_bucket_or_from_a_disk_is_not_done_again(client, bucket, servers):
    make(*UPPER), cc.map_shards(upper(), "in", "out"), starts()
    for path in filter(Path.is_file, [*Path("in").rglob("*"), *Path("out").rglob("*")]):
        bucket.put(str(path), path.read_bytes())
    assert run(bucket).skipped == 6
    for name, data in bucket.everything().items():
        bucket.put(f"moved/{name.replace('in/', 'raw/')}", data)
    bucket.proxy.requests.clear()
    assert run(bucket, inputs="moved/raw", output="moved/out").skipped == 6
    assert (starts(), bucket.proxy.paths("GET", ".txt")) == ({}, [])


@on("MinIO", "Azurite")  # on Azure, equal bytes get another ETag
def test_equal_bytes_stop_a_rerun_at_the_next_stage_with_no_download(client, bucket, capsys):
    def cut(source, target, length):
        target.write_text(source.read_text()[:length])

    bucket.put("in/short.txt", "ab"), bucket.put("in/long.txt", "abcdef")
    run(bucket, functools.partial(cut, length=3), output="one"), run(bucket, inputs="one"), starts()
    assert run(bucket, functools.partial(cut, length=4), output="one").done == 2
    bucket.proxy.requests.clear()
    assert (run(bucket, inputs="one").skipped, starts()) == (1, {"long.txt": 1})
    assert "comparing" not in capsys.readouterr().err
    assert bucket.proxy.paths("GET", "short") == []


def test_an_input_with_a_new_etag_is_compared_once(client, bucket):
    def size(source, target):
        target.write_text(str(source.stat().st_size))

    bucket.put("in/a.bin", data := os.urandom(11 * 2**20))
    run(bucket, size)
    bucket.fs.pipe_file(f"{bucket.name}/in/a.bin", data, chunksize=5 * 2**20)  # in parts
    for downloads in (1, 0):
        bucket.proxy.requests.clear()
        assert (run(bucket, size).skipped, len(bucket.proxy.paths("GET", "a.bin"))) == (1, downloads)


def test_the_next_stage_refuses_an_unfinished_or_outdated_bucket_and_follows_a_takedown(client, bucket, monkeypatch):
    def second():
        return run(bucket, shutil.copyfile, inputs="out", output="two")

    bucket.make()
    with pytest.raises(cc.ShardsFailed):
        run(bucket, upper(on_00="1 / 0", on_01="1 / 0", on_02="1 / 0", on_03="1 / 0"), retries=0)
    run(bucket), second()
    bucket.put("in/00.txt", "other")
    with pytest.raises(BadInput, match=r"outdated outputs, such as 00.txt .the input has changed"):
        second()
    for name, value in variables_for(bucket.proxy.url).items():
        monkeypatch.setenv(name, value)
    shown = shards_command(bucket / "out")
    assert (shown["output"], shown["done"], shown["outdated"]) == (bucket / "out", 5, 1)
    assert shown["outdated_shards"][0]["source"] == bucket / "in/00.txt"
    bucket.remove("in/00.txt")
    run(bucket, orphans="remove"), second()
    assert bucket.outputs("two") == {name: text for name, text in UPPER.items() if name != "00.txt"}


def test_an_object_that_we_did_not_write_is_never_replaced_though_it_comes_after_the_listing(client, bucket):
    def fault(request):
        if request.method == "GET" and request.path.endswith("/in/a.txt"):
            bucket.put("out/a.txt", "a colleague's")

    bucket.make("a.txt")
    bucket.proxy.fault, bucket.proxy.dropped_headers = fault, ("if-none-match",)
    for _ in range(2):
        with pytest.raises(BadInput, match=f"did not write {bucket / 'out/a.txt'}"):
            run(bucket)
    assert (bucket.outputs(), starts()) == ({"a.txt": "a colleague's"}, {"a.txt": 1})
    with pytest.raises(BadInput, match="lies inside the inputs"):
        run(bucket, output="in/out")


def test_a_failure_names_urls_and_withdraws_the_old_output(client, bucket):
    bucket.make("a.txt", "b.txt")
    run(bucket)
    failing = upper(on_a="raise ValueError(f'{source} to {target}')")
    result = run(bucket, failing, version=2, retries=0, max_failed=1)
    (failed,) = result.failed
    assert (failed.source, failed.cause) == (
        bucket / "in/a.txt",
        f"ValueError: {bucket / 'in/a.txt'} to {bucket / 'out/a.txt'}",
    )
    assert (bucket.outputs(), bucket.withdrawn()) == ({"b.txt": "B.TXT"}, ["A.TXT"])
    again = cc.map_shards(upper(), result.failed, bucket / "out", version=2, storage_options=bucket.options)
    assert again.outputs == [bucket / "out/a.txt"]


def test_an_input_that_changes_while_it_is_read_is_done_again(client, bucket):
    changes = itertools.count()

    def fault(request):
        if request.method == "HEAD" and request.path.endswith("/in/a.txt") and Path("starts").exists():
            next(changes) or bucket.put("in/a.txt", "z.txt")

    bucket.make("a.txt")
    bucket.proxy.fault = fault
    run(bucket, retries=0)
    assert (bucket.outputs(), starts(), run(bucket).skipped) == ({"a.txt": "Z.TXT"}, {"a.txt": 2}, 1)


def test_a_function_may_fork_and_may_change_its_copy_as_no_store_is_opened_in_a_worker(client, bucket):
    def forking(source, target):
        if not (child := os.fork()):
            source.rename(target)
            os._exit(0)
        os.waitpid(child, 0)
        return {"has s3fs": "s3fs" in sys.modules}

    bucket.make()
    assert run(bucket, forking).counters == {"has s3fs": 0}
    assert bucket.outputs() == {name: name for name in UPPER}


def test_a_function_may_write_nothing_or_an_empty_folder(client, bucket):
    def sparse(source, target):
        if source.stem == "a":
            target.mkdir()
        return {"seen": 1}

    bucket.make("a.txt", "b.txt")
    assert (run(bucket, sparse).done, run(bucket, sparse).skipped, bucket.outputs()) == (2, 2, {})


def test_workers_need_the_stores_library_but_not_our_package(box, bucket):
    programs = environments.build("dependencies-s3")
    bucket.make()
    with cluster(n_workers=0) as made, Client(made):
        box.start(
            programs / "dask", "worker", made.scheduler_address, "--no-nanny", "--no-dashboard", "--host=127.0.0.1"
        )
        assert run(bucket, shutil.copyfile).done == 6
    assert bucket.outputs() == {name: name for name in UPPER}


def test_an_idle_worker_takes_over_what_a_busy_one_has_downloaded_ahead(client, bucket):
    bucket.make()
    others = f"len(open({os.path.abspath('starts')!r}).read().split()) == 6"
    assert run(bucket, upper(on_00=waiting_until(others))).done == 6
    assert (bucket.outputs(), starts()) == (UPPER, dict.fromkeys(UPPER, 1))


@pytest.fixture
def sftp(box):
    """A real sshd on loopback. Returns the URL of the sandbox, and the options."""
    require(os.getuid() == 0, "root, to start sshd"), require_programs("sshd")
    os.makedirs("/run/sshd", exist_ok=True)
    box.start("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key := box.dir / "key").exits(0)
    settings = [f"AuthorizedKeysFile {key}.pub", "StrictModes no", "PidFile none", "Subsystem sftp internal-sftp"]
    config = box.write("sshd_config", "\n".join([*settings, "UsePAM yes", "ListenAddress 127.0.0.1"]))
    box.start("/usr/sbin/sshd", "-D", "-f", config, "-h", key, "-p", port := free_port())
    until(lambda: is_listening(port), "sshd")
    return f"sftp://root@127.0.0.1:{port}{box.dir}", {"key_filename": str(key), "look_for_keys": False}


def test_a_file_system_behind_a_url_serves_too(client, box, sftp):
    def call(**options):
        return cc.map_shards(upper(), f"{sftp[0]}/in", f"{sftp[0]}/out", storage_options=sftp[1], **options)

    make("a.txt", folder=box.dir / "in"), make("b.txt", folder=box.dir / "linked")
    (box.dir / "in/de").symlink_to(box.dir / "linked")
    assert (call().done, call().skipped, call(version=2).done) == (2, 2, 2)
    box.write("in/a.txt", "x.txt"), os.remove(box.dir / "in/de/b.txt")
    assert call(version=2, orphans="remove").done == 1
    assert (outputs(box.dir / "out"), withdrawn(box.dir / "out")) == ({"a.txt": "X.TXT"}, ["B.TXT"])
    assert not list(box.dir.glob("out/.shards/work-*"))
    (box.dir / "in/not mounted").symlink_to(box.dir / "nowhere")
    with pytest.raises(BadInput, match="in/not mounted is a link that leads nowhere"):
        call()


def test_a_listing_that_the_stage_before_has_overtaken_is_not_taken_for_its_whole_output(client, bucket):
    def fault(request):
        if request.method == "GET" and "/out/.shards/records/" in request.path:
            bucket.put("out/05.txt", "05.TXT")

    bucket.make()
    run(bucket), bucket.remove("out/05.txt")
    bucket.proxy.fault = fault
    with pytest.raises(BadInput, match="while it was listed"):
        run(bucket, inputs="out", output="two")
    assert run(bucket, inputs="out", output="two").done == 6

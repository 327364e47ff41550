"""The Python API, with jobs on this machine."""

import inspect

import curator_cluster as cc
from support.api import run
from support.harness import HOLDING, ROOT


def test_a_job_is_submitted_joined_read_and_stopped_in_silence(box):
    body = f"""
        import logging, resource, threading, psutil
        def globals_now():
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
            return resource.getrlimit(resource.RLIMIT_NOFILE), dict(os.environ), handlers, logging.root.handlers[:]
        resource.setrlimit(resource.RLIMIT_NOFILE, (500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        before = globals_now()

        spec = {{"run": "python {box.script(HOLDING)}", "cluster": {{"workers": 1}}, "resources": {{"cpus": 2}}}}
        job = cc.submit(spec)
        assert cc.open_job().directory == cc.open_job(job.id).directory == cc.open_job(job).directory == job.directory
        try:
            job.wait(timeout=0)
        except TimeoutError as error:
            assert isinstance(error, cc.Problem) and job.name in str(error)
        else:
            sys.exit("it did not time out")
        assert globals_now() == before
        with job.connect() as client:
            assert client.submit(abs, -2).result() == 2
        assert (job.status().state, job.status().exit_code) == ("running", None)
        status = job.stop()
        assert (status.state, status.exit_code, status.has_ended) == ("interrupted", 143, True)
        assert repr(job.wait()) == repr(status) and "stop" in status.reason
        assert "==> scheduler.log <==" in job.logs()
        assert job.logs(role="output", lines=1).startswith("curator-cluster: interrupted")
        assert all(child.status() != "zombie" for child in psutil.Process().children())
    """
    assert run(box, body).output == ""
    box.ended("interrupted", 143)


def test_threads_and_a_running_event_loop_may_submit_and_wait(box):
    body = """
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        def code_of(number):
            return cc.submit({"name": "same", "run": f"exit {number}"}).wait().exit_code

        async def as_in_jupyter():
            return code_of(9)

        with ThreadPoolExecutor(6) as pool:
            print(list(pool.map(code_of, range(6))), asyncio.run(as_in_jupyter()))
    """
    assert run(box, body).output == "[0, 1, 2, 3, 4, 5] 9\n"


def test_output_and_messages_come_when_asked_for(box):
    body = """
        import contextlib, io, logging
        logging.basicConfig(level="INFO", format="%(levelname)s %(message)s")
        job = cc.submit({"run": "printf 'caf\\\\303\\\\251\\\\n'", "resources": {"cpus": 2}})
        with contextlib.redirect_stdout(io.StringIO()) as cell:  # a notebook's has no descriptor either
            assert job.wait(follow=True).exit_code == 0
        assert "café\\n" in cell.getvalue()
    """
    assert run(box, body).output == "WARNING job: this machine cannot honour resources.cpus, so it is ignored.\n"


def test_a_job_stays_itself_when_its_directory_is_used_again(box):
    body = """
        jobs, settings = [], {"job_dir": "j", "mode": "per-node"}
        for code in (3, 4):
            jobs.append(cc.submit({"run": f"echo run {code}; exit {code}", "cluster": settings}))
            jobs[-1].wait()
        print([(job.status().exit_code, job.logs(role="rank").strip()) for job in jobs])
    """
    assert run(box, body).stdout == "[(3, 'run 3'), (4, 'run 4')]\n"


def test_the_package_loads_its_api_only_when_used_and_all_of_it_is_documented(box):
    script = "import sys, curator_cluster; print(*[name for name in sys.modules if name.startswith('curator_cluster')])"
    assert box.start("python", "-c", script).exits(0).stdout == "curator_cluster\n"
    page = (ROOT / "docs/python.md").read_text()
    members = {name: member for name, member in vars(cc.Job).items() if not name.startswith("_")}
    for name, member in {**members, "submit": cc.submit, "open_job": cc.open_job}.items():
        assert member.__doc__
        assert "return" in inspect.get_annotations(getattr(member, "fget", member))
        assert f".{name}" in page
    assert not hasattr(cc, "no_such_name")

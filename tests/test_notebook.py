"""A job with no command."""

import json
import re
import shlex
import stat
from pathlib import Path

import pytest
from harness import kill_at_once, until

# Talks to JupyterLab as a browser would: argv is the port, the token and what to do.
BROWSER = """
    import asyncio, http.client, uuid
    from tornado.httpclient import HTTPRequest
    from tornado.websocket import websocket_connect
    port, token, action = sys.argv[1:4]
    auth = {"Authorization": f"token {token}"}

    def call(method, path, headers):
        connection = http.client.HTTPConnection("localhost", int(port))
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()

    async def run_notebook(path):
        cells = json.loads(call("GET", f"/api/contents/{path}", auth)[1])["content"]["cells"]
        kernel = json.loads(call("POST", "/api/kernels", auth)[1])["id"]
        url = f"ws://localhost:{port}/api/kernels/{kernel}/channels"
        socket = await websocket_connect(HTTPRequest(url, headers=auth))
        for cell in (cell for cell in cells if cell["cell_type"] == "code"):
            header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "s", "version": "5.3"}
            content = {"code": cell["source"], "silent": False}
            request = {"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"}
            socket.write_message(json.dumps(request))
            while True:
                message = json.loads(await socket.read_message())
                assert message["msg_type"] != "error", message
                print(message["content"].get("text", ""), end="")
                answers = message["parent_header"].get("msg_id") == header["msg_id"]
                if answers and message["content"].get("execution_state") == "idle":
                    break

    async def open_dashboard(path):
        url = f"ws://localhost:{port}{path}?token={token}"
        await (await websocket_connect(HTTPRequest(url, headers=auth), subprotocols=["bokeh", "x"])).read_message()

    if action == "quit":
        call("POST", "/api/shutdown", auth)
    elif action.endswith("/ws"):
        asyncio.run(open_dashboard(action))
    elif action.endswith(".ipynb"):
        asyncio.run(run_notebook(action))
    else:
        print(*(call("GET", action, headers)[0] for headers in (auth, {}, {"Authorization": "token x"})))
"""


@pytest.mark.extras
def test_the_notebook_script_serves_jupyter_and_the_dashboard_through_one_tunnel(slurm, testbed):
    slurm.copy("scripts", "examples")
    number = slurm.queue("scripts/start-distributed-notebook.sh", env={"SCRIPT_COMMAND": "exit 9"})
    slurm.batch_says("to end the job")
    output = slurm.batch_output
    tunnel = re.search(r"on your laptop: (ssh .*)", output)[1]
    port = re.search(r"http://localhost:(\d+)/lab\n", output)[1]
    dashboard = re.search(rf"http://localhost:{port}(/proxy/\d+/status)", output)[1]
    shown = slurm.cli("status", number).exits(0).stdout
    token = re.search(rf"http://localhost:{port}/lab\?token=(\w+)", shown)[1]
    assert tunnel in shown
    assert "SCHEDULER_ADDRESS=tls://10.77.0.1:" in output
    assert stat.S_IMODE(next(slurm.job.rglob("token")).stat().st_mode) == 0o600
    assert slurm.processes("jupyter")
    assert not slurm.processes(token)
    as_nobody = ["setpriv", "--reuid", "nobody", "env", f"PATH={slurm.environ['PATH']}"]
    to_others = testbed("run", *as_nobody, "curator-cluster", "status", slurm.job)
    assert "/lab\n" in to_others
    assert token not in to_others

    ssh = slurm.start(*shlex.split(tunnel))
    until(lambda: f":{port} " in testbed("run", "ss", "-Hltn"), "the tunnel")
    browser = ["python", slurm.script(BROWSER), port, token]
    assert slurm.start(*browser, "/api/contents").exits(0).stdout == "200 403 403\n"
    assert slurm.start(*browser, dashboard).exits(0).stdout == "200 302 302\n"  # to the login page
    slurm.start(*browser, "examples/notebook.ipynb").exits(0).says("tasks ran on n1 n2")
    kill_at_once(slurm.processes("ssh "))
    assert ssh.code != 0

    slurm.cli("stop", number).exits(0)
    assert testbed.ended_job(number) == ("COMPLETED", 0)
    assert token not in slurm.batch_output + slurm.logs()
    assert "Traceback" not in slurm.logs()
    slurm.ended("succeeded", 0, "stop")


@pytest.mark.extras
def test_quitting_jupyter_ends_the_job_and_no_configuration_turns_its_token_off(box):
    box.write("config/jupyter_server_config.py", "c.ServerApp.token = c.IdentityProvider.token = ''")
    box.write("config/jupyter_lab_config.py", "c.NotebookApp.token = ''")
    box.write("my notebooks/seen.txt", "")
    job = box.cli("run", env={"JUPYTER_CONFIG_DIR": box.dir / "config", "BASE_DIR": "my notebooks"}).says(
        "to end the job"
    )
    notebook = box.cli("status", "--json").json()["notebook"]
    browser = ["python", box.script(BROWSER), notebook["port"], notebook["token"]]
    assert box.start(*browser, "/api/contents/seen.txt").exits(0).stdout == "200 403 403\n"
    box.start(*browser, "quit").exits(0)
    assert "ssh " not in job.exits(0).stderr
    box.ended("succeeded", 0, "quitting JupyterLab")


@pytest.mark.extras
def test_a_notebook_changes_its_workers_and_gets_a_progress_bar(box):
    box.write("in/a.txt", ""), box.write("in/b.txt", "")
    sources = [
        "import curator_cluster as cc; from distributed import Client; client = Client(); cc.stage('x', workers=2)",
        "print(len(client.nthreads()), cc.map_shards(lambda source, target: target.touch(), 'in', 'out').done)",
    ]
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [{**cell, "source": source} for source in sources]
    box.write("own.ipynb", json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}))
    job = box.cli("run", "--workers", 1).says("to end the job")
    book = box.cli("status", "--json").json()["notebook"]
    shown = box.start("python", box.script(BROWSER), book["port"], book["token"], "own.ipynb").exits(0).stdout
    assert re.search(r"(?s)lambda ░{30} 0 of 2.*\rlambda █{30} 2 of 2", shown)
    assert "2 2\n" in shown
    box.cli("stop").exits(0), job.exits(0)


@pytest.mark.extras
def test_a_token_in_the_dashboards_address_reaches_no_log(box):
    dashboard = re.search(r"/proxy/\d+/status", box.cli("run", "--workers", 1).says("to end the job").stderr)[0]
    notebook = box.cli("status", "--json").json()["notebook"]
    box.start("python", box.script(BROWSER), notebook["port"], notebook["token"], f"{dashboard}/ws").exits(0)
    box.cli("stop").exits(0)
    assert notebook["token"] not in box.logs()
    for log in ("jupyter.log", "scheduler.log"):  # the latter, as Bokeh knows no such session
        assert "status/ws?token=..." in (box.job / "logs" / log).read_text()


@pytest.mark.extras
def test_a_taken_notebook_port_fails_the_job(box):
    import socket

    with socket.create_server(("127.0.0.1", 0)) as taken:
        box.cli("run", "--notebook-port", taken.getsockname()[1]).exits(125).says("already in use")
    box.ended("failed", 125, "JupyterLab")


@pytest.mark.parametrize("jupyter", [pytest.param(True, marks=pytest.mark.extras), False])
def test_an_idle_job_gives_its_nodes_back(box, jupyter):
    assert ("JupyterLab: " in box.cli("run", "--idle-timeout", 2).exits(0).stderr) == jupyter
    box.ended("succeeded", 0, "idleness")


def test_without_jupyter_the_cluster_serves_clients_until_the_marker_is_touched(box):
    job = box.cli("run").says("curator_cluster.connect(")
    assert "pip install 'curator-cluster[notebook]'" in job.stderr
    script = "import curator_cluster; print(curator_cluster.connect().submit(abs, -2).result())"
    assert box.start("python", "-c", script).exits(0).stdout == "2\n"
    (box.job / "logs/done.txt").touch()
    job.exits(0)
    box.ended("succeeded", 0, "by hand")


@pytest.mark.extras
def test_a_kernel_opens_no_port_on_which_another_user_could_read_its_cells(box):
    job = box.cli("run", "--workers", 1).says("to end the job")
    notebook = box.cli("status", "--json").json()["notebook"]
    cell = "import ipykernel; print(ipykernel.get_connection_info())"
    code = {"cell_type": "code", "source": cell, "metadata": {}, "outputs": [], "execution_count": None}
    box.write("cell.ipynb", json.dumps({"cells": [code], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
    kernel = box.start("python", box.script(BROWSER), notebook["port"], notebook["token"], "cell.ipynb").json()
    assert kernel["transport"] == "ipc"
    iopub = Path(f"{kernel['ip']}-{kernel['iopub_port']}")
    assert iopub.is_socket()
    assert stat.S_IMODE(iopub.parent.stat().st_mode) & 0o077 == 0
    box.cli("stop").exits(0)
    job.exits(0)


def test_a_blocked_scheduler_is_not_idle(box):
    job = box.cli("run", "--workers", 1, "--idle-timeout", 12, "--job-dir", "curator-jobs/job")
    until((box.dir / "curator-jobs/job/logs/attempts").exists, "the job directory")
    block = "client.run_on_scheduler(lambda: __import__('time').sleep(16)); print(client.submit(abs, -1).result())"
    script = f"import curator_cluster; client = curator_cluster.connect('{box.dir}/curator-jobs/job'); {block}"
    assert box.start("python", "-c", script).exits(0).stdout == "1\n"
    box.cli("stop").exits(0)
    job.exits(0)

"""A job with no command."""

import json
import re
import stat
from pathlib import Path

import pytest

from support.harness import until
from support.notebook import BROWSER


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

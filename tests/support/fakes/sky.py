"""The `sky` program, with this machine for a cloud. The task goes through SkyPilot's real parser.

A cluster is a folder under $FAKE_SKY, with a home for each node. As with the real one, a server carries the launch out,
and goes on when `sky launch` ends; the command's exit code is lost; and `down` knows only clusters that exist, and
exits 0 whatever happens. $FAKE_SKY_FAULT may be `full` (no capacity), `stuck` (`down` fails) or `blind` (`status` too).

The server's files are in $FAKE_SKY-server. While `offline` is there no call gets through, and while `hold` is there no
cluster is made. `calls` lists every call.
"""

import atexit
import contextlib
import gc
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

CLOUD, FAULT = Path(os.environ["FAKE_SKY"]), os.environ.get("FAKE_SKY_FAULT")
SERVER = Path(f"{CLOUD}-server")


def offline(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):  # for some keys, the parser fetches a catalogue
        sys.exit(f"SkyPilot's parser tried to use the network: {arguments}")


def parse(path):
    sys.addaudithook(offline)
    import sky

    task = sky.Task.from_yaml(path)
    task.validate_name()
    return task


def read(path, otherwise=None):
    with contextlib.suppress(FileNotFoundError):
        return json.loads(path.read_text())
    return otherwise


def write(path, content):
    path.with_suffix(".new").write_text(json.dumps(content))
    path.with_suffix(".new").replace(path)


def note_request(name, /, **keys):
    write(SERVER / f"{name}.json", {**read(SERVER / f"{name}.json", {}), **keys})


def connect():
    if (SERVER / "offline").exists():
        print("Connection to the cluster closed.", flush=True)
        sys.exit("sky.exceptions.ApiServerConnectionError: Could not connect to SkyPilot API server")


def launch(name, path):
    task = parse(path)
    note_request(name, request_id=f"id-{name}", name="sky.launch", cluster_name=name, status="RUNNING")
    if not os.fork():
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        note_request(name, pid=os.getpid())
        try:
            serve(name, task)
        finally:
            os._exit(0)
    follow_request(name)
    print("Job submitted, ID: 1", flush=True)
    follow_log(name)


def serve(name, task):
    while (SERVER / "hold").exists():
        time.sleep(0.05)
    if FAULT == "full":
        error = "sky.exceptions.ResourcesUnavailableError: Failed to provision all possible launchable resources."
        note_request(name, status="FAILED", error=error)
        return
    network = f"127.{random.randint(1, 250)}.{random.randint(1, 250)}"
    homes = [CLOUD / name / str(rank) for rank in range(task.num_nodes)]
    for home in homes:
        (home / "sky_workdir").mkdir(parents=True)
        if task.workdir:
            shutil.copytree(task.workdir, home / "sky_workdir", dirs_exist_ok=True)
        for target, source in (task.file_mounts or {}).items():
            (copy := home / target.removeprefix("~/")).parent.mkdir(exist_ok=True)
            shutil.copy(source, copy)
    secrets = {key: getattr(value, "get_secret_value", lambda v=value: v)() for key, value in task.secrets.items()}
    shared = {"PATH": os.environ["FAKE_SKY_PATH"], "TEST_TAG": os.environ["TEST_TAG"], **task.envs, **secrets}
    addresses = "\n".join(f"{network}.{rank + 1}" for rank in range(len(homes)))
    log, cancelled = (CLOUD / name / "log").open("ab"), CLOUD / name / "cancelled"
    note_request(name, status="SUCCEEDED")

    for script, stage in ((task.setup, "SETUP_"), (task.run, "")):
        nodes = []
        for rank, home in enumerate(homes):
            own = {"HOME": str(home), f"SKYPILOT_{stage}NODE_RANK": str(rank), f"SKYPILOT_{stage}NODE_IPS": addresses}
            own |= {"SKYPILOT_NUM_NODES": str(len(homes)), "SKYPILOT_TASK_ID": f"sky-2026_{name}_1"}
            where = {"cwd": home / "sky_workdir", "env": {**shared, **own}, "stdout": log, "stderr": log}
            nodes.append(subprocess.Popen(["bash", "-c", script], **where))
        while None in (codes := [node.poll() for node in nodes]) and not any(codes) and not cancelled.exists():
            time.sleep(0.05)
        for node in nodes:
            node.terminate()
        if failed := any([node.wait() for node in nodes]):  # noqa: C419
            break
    write(CLOUD / name / "code", (103 if cancelled.exists() else 100) if failed else 0)


def follow_request(name):
    while (request := read(SERVER / f"{name}.json"))["status"] == "RUNNING":
        connect()
        time.sleep(0.05)
    if request["status"] != "SUCCEEDED":
        sys.exit(request.get("error", "sky.exceptions.RequestCancelled"))


def job_code(name):
    if not (CLOUD / name).exists():
        sys.exit(f"sky.exceptions.ClusterDoesNotExist: Cluster {name!r} does not exist.")
    return read(CLOUD / name / "code", 101)


def follow_log(name, last_lines=0):
    job_code(name)
    with (CLOUD / name / "log").open("rb") as log:
        os.write(1, b"".join(log.readlines()[-last_lines:]))
        while True:
            connect()
            code = job_code(name)
            os.write(1, log.read())
            if code != 101:
                sys.exit(code)
            time.sleep(0.05)


def end_server(name):
    with contextlib.suppress(ProcessLookupError, KeyError):
        os.killpg(read(SERVER / f"{name}.json")["pid"], signal.SIGTERM)


def check_calls():
    """SkyPilot's real command line must take each call so far."""
    sys.addaudithook(offline)
    from sky.client.cli.command import cli

    for line in set((SERVER / "calls").read_text().splitlines()):
        command, words = cli, json.loads(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words)


def schema():
    from sky.utils import schemas

    parts = {"": schemas.get_task_schema(), "resources": schemas.get_resources_schema()}
    parts["file_mounts./data"] = schemas.get_storage_schema()
    print(json.dumps({where: list(part["properties"]) for where, part in parts.items()}))


def main(*words):
    CLOUD.mkdir(exist_ok=True)
    SERVER.mkdir(exist_ok=True)
    match words:
        case ["parse", *paths]:
            return print(json.dumps([parse(path).to_yaml_config() for path in paths], default=str))
        case ["check-calls"]:
            return check_calls()
        case ["schema"]:
            return schema()
    with (SERVER / "calls").open("a") as calls:
        print(json.dumps(words), file=calls)
    connect()
    match words:
        case ["launch", *_, "--cluster", name, path]:
            launch(name, path)
        case ["api", "status", *_, "--cluster", name, "--output", "json"]:
            print("Starting the API server [local]")
            print(json.dumps(list(filter(None, [read(SERVER / f"{name}.json")])), indent=2))
        case ["api", "logs", request]:
            follow_request(request.removeprefix("id-"))
        case ["api", "cancel", request]:
            end_server(request.removeprefix("id-"))
            note_request(request.removeprefix("id-"), status="CANCELLED")
        case ["logs", "--status", name]:
            sys.exit(job_code(name))
        case ["logs", *flags, name]:
            print(f"Tailing logs of the last job on cluster {name!r}...", flush=True)
            follow_log(name, int(flags[1]) if flags else 1000)
        case ["cancel", *_, name]:
            (CLOUD / name / "cancelled").touch()
        case ["status", *_] if FAULT == "blind":
            sys.exit("sqlite3.OperationalError: database is locked")
        case ["status", *_]:
            print(json.dumps([{"name": path.name, "status": "UP"} for path in CLOUD.iterdir()], indent=2))
        case ["down", *_] if FAULT in ("stuck", "blind"):
            print("Terminating cluster failed.")
        case ["down", *_, name] if (CLOUD / name).exists():
            end_server(name)
            shutil.rmtree(CLOUD / name)
        case ["down", *_]:
            print("Cluster(s) not found (tip: see `sky status`).")
        case _:
            sys.exit(2)
    return None


if __name__ == "__main__":
    gc.disable()  # it would take a third of the time of SkyPilot's import, and more at the exit
    atexit.register(gc.freeze)
    main(*sys.argv[1:])

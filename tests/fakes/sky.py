"""The `sky` program, with this machine for a cloud. The task goes through SkyPilot's real parser.

A cluster is a folder under $FAKE_SKY, with a home for each node. As the real one does, `launch` loses
the command's exit code and leaves the cluster up after a failure. $FAKE_SKY_FAULT may be `full` (no
capacity) or `stuck` (`down` says that it failed, and exits 0).
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

CLOUD, FAULT = Path(os.environ["FAKE_SKY"]), os.environ.get("FAKE_SKY_FAULT")


def offline(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):  # for some keys, the parser fetches a catalogue
        sys.exit(f"SkyPilot's parser tried to use the network: {arguments}")


def parse(path):
    sys.addaudithook(offline)
    import sky

    task = sky.Task.from_yaml(path)
    task.validate_name()
    return task


def launch(name, path):
    task = parse(path)
    if FAULT == "full":
        sys.exit("sky.exceptions.ResourcesUnavailableError: Failed to provision all possible launchable resources.")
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

    for script, stage in ((task.setup, "SETUP_"), (task.run, "")):
        nodes = []
        for rank, home in enumerate(homes):
            own = {"HOME": str(home), f"SKYPILOT_{stage}NODE_RANK": str(rank), f"SKYPILOT_{stage}NODE_IPS": addresses}
            own |= {"SKYPILOT_NUM_NODES": str(len(homes)), "SKYPILOT_TASK_ID": f"sky-2026_{name}_1"}
            nodes.append(subprocess.Popen(["bash", "-c", script], cwd=home / "sky_workdir", env={**shared, **own}))
        cancelled = CLOUD / name / "cancelled"
        while None in (codes := [node.poll() for node in nodes]) and not any(codes) and not cancelled.exists():
            time.sleep(0.05)
        for node in nodes:
            node.terminate()
        codes = [node.wait() for node in nodes]
        if any(codes):
            sys.exit(103 if cancelled.exists() else 100)


def main(command, *words):
    CLOUD.mkdir(exist_ok=True)
    if command == "launch":
        launch(words[words.index("--cluster") + 1], words[-1])
    elif command == "parse":
        print(json.dumps(parse(words[0]).to_yaml_config(), default=str))
    elif command == "cancel":
        (CLOUD / words[-1] / "cancelled").touch()
    elif command == "status":
        print(json.dumps([{"name": path.name} for path in CLOUD.iterdir()]))
    elif command == "down" and FAULT == "stuck":
        print("Terminating cluster failed.")
    elif command == "down":
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(CLOUD / words[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])

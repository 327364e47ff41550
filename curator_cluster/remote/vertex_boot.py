"""The first thing that runs in a Vertex AI container. It is sent as text, so it holds no dollar sign."""

import base64
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile


def main() -> None:
    orders = json.loads(base64.b64decode(os.environ.pop("CURATOR_CLUSTER_PACKED")))
    os.environ.update(orders["variables"])
    home = os.path.join(tempfile.gettempdir(), orders["name"])
    words = [sys.executable, "-m", "curator_cluster", "run"]
    if orders["archive"]:
        with tarfile.open(orders["archive"]) as archive:
            archive.extraction_filter = lambda member, _: member
            archive.extractall(home)
        words[1:3] = [os.path.join(home, "curator_cluster.zip")]
        if os.path.isdir(os.path.join(home, "work")):
            os.chdir(os.path.join(home, "work"))
        missing = [name for module, name in orders["needs"].items() if not importlib.util.find_spec(module)]
        if missing and subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *missing]):
            sys.exit("curator-cluster: the image lacks " + " ".join(missing) + ", and pip could not add them.")
    elif not orders["activated"] and not importlib.util.find_spec("curator_cluster"):
        sys.exit("curator-cluster: the image lacks curator-cluster. Install it there, or set vertex.staging.")
    for target, source, copy in orders["mounts"]:
        target, source = os.path.abspath(os.path.expanduser(target)), os.path.join(home, source)
        try:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if copy and os.path.isdir(source):
                shutil.copytree(source, target, dirs_exist_ok=True)
            elif copy:
                shutil.copy(source, target)
            elif os.path.realpath(target) != os.path.realpath(source):
                if os.path.isdir(target):
                    os.rmdir(target)
                os.symlink(source, target)
        except OSError as error:
            if copy or os.path.realpath(target) != os.path.realpath(source):
                sys.exit(f"curator-cluster: cannot make {target} ({error.strerror}). Use {source} in its place.")
    words[:1] = orders["activated"] or words[:1]
    os.execvp(words[0], words)


if __name__ == "__main__":
    main()

"""The `image` fixture: the Dockerfile, built on plain Debian and unpacked for Apptainer."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import environments
from support.environments import CACHE
from support.harness import ROOT, require_programs

APPTAINER = Path("/opt/apptainer/bin")


def shell(*words):
    environ = {**os.environ, "STORAGE_DRIVER": "vfs", "PATH": f"{APPTAINER}:{os.environ['PATH']}"}
    done = subprocess.run(list(map(str, words)), env=environ, cwd=ROOT, capture_output=True, text=True, umask=0o022)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def build(image, work):
    buildah = ["buildah", "--root", work / "store", "--runroot", work / "run"]
    with environments.stale(CACHE / "debian.stamp", "bookworm with libstdc++") as needed:
        if needed:
            sources = [p for p in ("/etc/apt/sources.list.d/debian.sources",) if os.path.exists(p)]
            packages = "--include=python3,python3-venv,ca-certificates,libstdc++6"
            shell("mmdebstrap", "--variant=essential", packages, "bookworm", CACHE / "debian.tar", *sources)
    base = shell(*buildah, "from", "scratch")
    shell(*buildah, "add", base, CACHE / "debian.tar", "/")
    (conda := work / "conda/bin").mkdir(parents=True)  # private to one group, as in RAPIDS images
    (conda / "tool").write_text("#!/bin/sh\necho from conda\n")
    shell(*buildah, "add", "--chmod", "770", base, conda.parent, "/opt/conda")
    shell(*buildah, "config", "--env", "PATH=/usr/local/bin:/usr/bin:/bin", base)
    shell(*buildah, "commit", "--rm", base, "localhost/debian")
    # pip in the build gets this machine's index and certificates, and the image keeps neither.
    index = f"index-url = {os.environ['PIP_INDEX_URL']}\n" if "PIP_INDEX_URL" in os.environ else ""
    (work / "pip.conf").write_text(f"[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n{index}")
    mounts = ["-v", f"{work}/pip.conf:/etc/pip.conf:ro", "-v", "/etc/ssl/certs:/etc/ssl/certs:ro"]
    arguments = ["--build-arg", "BASE_IMAGE=localhost/debian", "--build-arg", "EXTRAS=examples"]
    shell(*buildah, "bud", "--isolation", "chroot", *mounts, *arguments, "-f", "container/Dockerfile", "-t", "app", ".")
    (CACHE / "image.json").write_text(shell(*buildah, "inspect", "--type", "image", "app"))
    shell(*buildah, "push", "--disable-compression", "app", f"oci:{work}/app")
    shell("apptainer", "build", "--disable-cache", "--force", "--sandbox", image, f"oci:{work}/app")
    image.chmod(0o755)


@pytest.fixture(scope="session")
def image(machines):
    require_programs("buildah", "mmdebstrap", APPTAINER / "apptainer")
    with (
        environments.locked("image"),
        environments.stale(CACHE / "image.stamp", environments.source_digest()) as needed,
    ):
        if needed:
            with tempfile.TemporaryDirectory(dir=CACHE) as work:
                build(CACHE / "image", Path(work))
    return CACHE / "image"

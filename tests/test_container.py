"""The image, built from the Dockerfile on plain Debian, and run by Apptainer."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import environments
import pandas as pd
import pytest
from environments import CACHE
from harness import HOLDING, ROOT, require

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
    shell(*buildah, "config", "--env", "PATH=/usr/local/bin:/usr/bin:/bin", base)
    shell(*buildah, "commit", "--rm", base, "localhost/debian")
    # pip in the build gets this machine's index and certificates, and the image keeps neither.
    index = f"index-url = {os.environ['PIP_INDEX_URL']}\n" if "PIP_INDEX_URL" in os.environ else ""
    (work / "pip.conf").write_text(f"[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n{index}")
    mounts = ["-v", f"{work}/pip.conf:/etc/pip.conf:ro", "-v", "/etc/ssl/certs:/etc/ssl/certs:ro"]
    arguments = ["--build-arg", "BASE_IMAGE=localhost/debian", "--build-arg", "EXTRAS=examples"]
    shell(*buildah, "bud", "--isolation", "chroot", *mounts, *arguments, "-f", "container/Dockerfile", "-t", "app", ".")
    shell(*buildah, "push", "app", f"docker-archive:{work}/app.tar")
    (CACHE / "image.json").write_text(shell(*buildah, "inspect", "--type", "image", "app"))
    shell("apptainer", "build", "--disable-cache", "--force", "--sandbox", image, f"docker-archive:{work}/app.tar")
    image.chmod(0o755)


@pytest.fixture(scope="session")
def image(machines):
    require(
        all(map(shutil.which, ["buildah", "mmdebstrap"])) and APPTAINER.exists(), "buildah, mmdebstrap and Apptainer"
    )
    with (
        environments.locked("image"),
        environments.stale(CACHE / "image.stamp", environments.source_digest()) as needed,
    ):
        if needed:
            with tempfile.TemporaryDirectory(dir=CACHE) as work:
                build(CACHE / "image", Path(work))
    return CACHE / "image"


def test_the_job_script_runs_the_example_in_the_image_on_two_nodes(slurm, image):
    slurm.copy("scripts", "examples")
    code, _, output = slurm.sbatch("scripts/start-slurm.sh", env={"CONTAINER_IMAGE": image, "PATH": "/usr/bin:/bin"})
    assert code == 0, output
    curated = pd.read_parquet(slurm.job / "curated")
    assert (len(curated), set(curated["host"])) == (24 * 350 + 50, {"n1", "n2"})
    assert "/opt/curator-cluster/bin" not in slurm.environ["PATH"]
    slurm.ended("succeeded", 0)


def test_the_image_sets_no_variable_but_path(image):
    config = json.loads((CACHE / "image.json").read_text())["OCIv1"]["config"]
    assert [variable.split("=")[0] for variable in config["Env"]] == ["PATH"]
    assert config["Entrypoint"] == ["/usr/local/bin/container-entrypoint.sh"]


def test_the_entrypoint_works_as_pid_1_with_a_read_only_root_and_no_home(slurm, image):
    checks = """
    assert b"curator-cluster" in open("/proc/1/cmdline", "rb").read() and os.getuid() != 0
    assert not any(os.access(path, os.W_OK) for path in ("/", "/tmp", "/var/tmp", os.environ["HOME"]))
    """
    isolated = ["--pid", "--no-init", "--no-mount=home,tmp", "--bind", slurm.dir]
    job = slurm.start(
        "apptainer", "run", *isolated, image, "python", slurm.script(checks + HOLDING), env={"TMPDIR": None}
    )
    job.says("holding")
    slurm.guard_and_node()[0].terminate()
    job.exits(143)
    slurm.ended("interrupted", 143)


def test_the_entrypoint_steps_aside_when_pyxis_uses_it_as_a_wrapper(slurm, image):
    job = slurm.start("apptainer", "run", "--bind", slurm.dir, image, "sh", "-c", "echo only this; exit 4").exits(4)
    assert job.stdout == "only this\n"
    assert not (slurm.dir / "curator-jobs").exists()


@pytest.mark.parametrize("runtime", ["pyxis", "apptainer"])
def test_submit_runs_the_example_file_in_a_container_with_the_users_variables(slurm, image, runtime):
    slurm.copy("examples")
    slurm.write("data/seen.txt", "mounted")
    odd = 'it\'s "a", b; $(touch /pwned) `id`\nsecond line'
    path = "/opt/curator-cluster/bin:/usr/bin:/mine"  # the image sets PATH, and ours has to win
    example = (ROOT / "examples/jobs/slurm.yaml").read_text()
    extra = f"  image: {image}\n  container: {runtime}\n  mounts: ['{slurm.dir}/data:/mnt']\n"
    extra += f"envs: {json.dumps({'ODD': odd, 'PATH': path})}\n"
    extra += """setup: printf '%s|%s|%s' "$ODD" "$PATH" "$(cat /mnt/seen.txt)" > "seen-$SLURM_NODEID"\n"""
    slurm.cli("submit", slurm.write("job.yaml", example + extra), "--wait").exits(0).says("8450 are unique")
    assert [(slurm.dir / f"seen-{node}").read_text() for node in (0, 1)] == [f"{odd}|{path}|mounted"] * 2


@pytest.mark.parametrize(("pinned", "code"), [("2025.2.0", 0), ("2024.12.1", 1)])
def test_installing_never_moves_the_dask_of_the_base(box, pinned, code):
    environments.uv("venv", "--seed", box.dir / "base")
    environments.uv("pip", "install", "--python", box.dir / "base", f"dask[distributed]=={pinned}")
    box.use(box.dir / "base/bin")
    network = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_"))}
    box.start("sh", ROOT / "container/install.sh", environments.wheel(), env=network).exits(code)
    assert box.start("python", "-c", "import dask; print(dask.__version__)").exits(0).stdout == f"{pinned}\n"
    assert (box.dir / "base/bin/curator-cluster").exists() == (code == 0)

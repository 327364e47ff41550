"""The image, built from the Dockerfile on plain Debian, and run by Apptainer."""

import json
import os
import re

import pandas as pd
import pytest

from support import environments
from support.environments import CACHE
from support.gpu import SHOW, rig
from support.harness import HOLDING, ROOT


def test_the_job_script_runs_the_example_in_the_image_on_two_nodes(slurm, image):
    slurm.copy("scripts", "examples")
    code, _, output = slurm.sbatch("scripts/start-slurm.sh", env={"CONTAINER_IMAGE": image, "PATH": "/usr/bin:/bin"})
    assert code == 0, output
    curated = pd.read_parquet(slurm.job / "curated")
    assert (len(curated), len(set(curated["host"]))) == (24 * 350 + 50, 2)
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
    fewer = "--set=run=python examples/curate.py --shards 2"
    slurm.cli("submit", slurm.write("job.yaml", example + extra), fewer, "--wait").exits(0).says("750 are unique")
    assert [(slurm.dir / f"seen-{node}").read_text() for node in (0, 1)] == [f"{odd}|{path}|mounted"] * 2


def test_the_pipeline_example_runs_in_a_container_over_two_allocations(slurm, image):
    slurm.copy("examples")
    sets = [f"slurm.image={image}", "slurm.cpus=1", "stages.filter.num_nodes=2"]
    sets.append("stages.filter.run=python examples/pipeline.py filter --shards 4")
    job = slurm.cli("submit", "examples/jobs/pipeline.yaml", "--wait", *(f"--set={one}" for one in sets))
    job.exits(0).says("follows in its own allocation").says("score: 1450 documents")
    slurm.ended("succeeded", 0)


@pytest.mark.parametrize(("pinned", "code"), [("2025.2.0", 0), ("2024.12.1", 1)])
def test_installing_never_moves_the_dask_of_the_base(box, pinned, code):
    environments.uv("venv", "--seed", box.dir / "base")
    environments.uv("pip", "install", "--python", box.dir / "base", f"dask[distributed]=={pinned}")
    box.use(box.dir / "base/bin")
    network = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_"))}
    box.start("sh", ROOT / "container/install.sh", environments.wheel(), env=network).exits(code)
    assert box.start("python", "-c", "import dask; print(dask.__version__)").exits(0).stdout == f"{pinned}\n"
    assert (box.dir / "base/bin/curator-cluster").exists() == (code == 0)


def test_any_user_can_read_the_bases_conda(slurm, image):
    assert slurm.start("apptainer", "exec", image, "/opt/conda/bin/tool").exits(0).stdout == "from conda\n"


def in_image(slurm, image, *words, script="start-slurm.sh", **environ):
    slurm.copy("scripts")
    return slurm.sbatch(f"scripts/{script}", *words, env={"CONTAINER_IMAGE": image, "TMPDIR": None, **environ})


def test_the_stand_in_behaves_as_pyxis_and_enroot_do(slurm, image):
    slurm.write("home/.profile", "PATH=$HOME/.local/bin:$PATH")
    srun = ["env", f"HOME={slurm.dir}/home", "srun", f"--container-image={image}"]
    seen = slurm.start(*srun, "sh", "-c", "stat -f -c %T /tmp; echo $PATH; cat /etc/environment").exits(0).stdout
    kind, path, *kept = seen.splitlines()
    assert (kind, path.split(":")[0]) == ("tmpfs", f"{slurm.dir}/home/.local/bin")
    assert "/opt/curator-cluster/bin" not in path
    assert kept == ["PATH=/opt/curator-cluster/bin:/usr/local/bin:/usr/bin:/bin"]
    slurm.start("srun", "--container-image=image.sqsh", "true").exits(1).says("docker image: image.sqsh")
    slurm.start(*srun, "--container-mounts=tmp:/mnt", "true").exits(1).says("must be absolute")


def test_the_notebook_script_with_no_flags_uses_each_gpu_and_spills_to_the_hosts_disk(slurm, image, testbed):
    rig(slurm)
    slurm.copy("scripts")
    rapids, driver = environments.build("rapids").parent, slurm.environ.pop("LD_LIBRARY_PATH")
    environ = {"CONTAINER_IMAGE": image, "MOUNTS": rapids, "CURATOR_CLUSTER_PYTHON": rapids / "bin/python"}
    before = [testbed("on", node, "ls", "/scratch") for node in ("n1", "n2")]  # earlier tests share these hosts
    environ |= {"TESTBED_DRIVER": driver, "TMPDIR": "/scratch", "CURATOR_CLUSTER_MEMORY_LIMIT": "1500MB"}
    number = slurm.queue("scripts/start-distributed-notebook.sh", env=environ)
    slurm.batch_says("to end the job")
    spill = """
    def spill(dask_worker):
        dask_worker.data["block"] = b"x" * 2**20
        while "block" not in dask_worker.data.disk:
            dask_worker.data.evict()
    Client().run(spill)
    """
    script = slurm.script(spill + SHOW)
    workers = slurm.cli("exec", number, "--", "python", script).json()
    assert [(w["host"], w["gpu"]) for w in workers] == [(node, gpu) for node in ("n1", "n2") for gpu in "01"]
    for node in ("n1", "n2"):
        assert len(testbed("on", node, "find", "/scratch", "-name", "block*").split()) == 2
    assert len(re.findall(r"/host/scratch/curator-\w+ \(\S+ \w+ free\)", slurm.batch_output)) == 2
    assert "warning" not in slurm.batch_output
    slurm.cli("stop", number).exits(0)
    assert testbed.ended_job(number) == ("COMPLETED", 0)
    assert [testbed("on", node, "ls", "/scratch") for node in ("n1", "n2")] == before


def test_scratch_in_the_containers_memory_gets_a_warning(slurm, image):
    srun = ["srun", f"--container-image={image}", f"--container-mounts={slurm.dir}:{slurm.dir}"]
    srun += [f"--container-workdir={slurm.dir}", "/usr/local/bin/container-entrypoint.sh"]
    job = slurm.start(*srun, "--", "true", env={"TMPDIR": None}).exits(0)
    assert "scratch in /tmp on n1 is in memory" in job.stderr


@pytest.mark.parametrize("way", ["neighbour", "installed", "submit", "bare srun"])
def test_the_images_own_python_beats_what_the_home_directory_holds(slurm, image, way):
    slurm.write("home/.profile", "PATH=$HOME/.local/bin:$PATH")
    for name in ("curator-cluster", "python3", "python"):
        slurm.write(f"home/.local/bin/{name}", "#!/bin/sh\nexit 99\n").chmod(0o755)
    slurm.prefix += ["env", f"HOME={slurm.dir}/home"]
    command = f"python {slurm.script('print(sys.prefix, Client().submit(lambda: sys.prefix).result())')}"
    if way == "submit":
        file = slurm.job_file(run=command, cluster={"workers": 1}, slurm={"image": str(image)})
        output = slurm.cli("submit", file, "--wait").exits(0).stdout
    elif way == "bare srun":
        slurm.copy("scripts")
        srun = ["srun", f"--container-image={image}", f"--container-mounts={slurm.dir}:{slurm.dir}"]
        entrypoint = slurm.dir / "scripts/container-entrypoint.sh"
        output = slurm.start(*srun, entrypoint, env={"SCRIPT_COMMAND": command, "JOB_DIR": slurm.dir}).exits(0).stdout
    else:
        slurm.copy("scripts")
        if way == "installed":
            (slurm.dir / "scripts/container-entrypoint.sh").unlink()
        _, _, output = slurm.sbatch(
            "-N1", "scripts/start-slurm.sh", env={"CONTAINER_IMAGE": image, "SCRIPT_COMMAND": command}
        )
    assert "/opt/curator-cluster /opt/curator-cluster\n" in output


def test_the_base_and_log_directories_are_mounted_whatever_mounts_says(slurm, image):
    slurm.write("data/seen.txt", "mounted")
    (slurm.dir / "image.sqsh").symlink_to(image)
    (base := slurm.dir / "base").mkdir()
    slurm.write("base/mine.txt", "base")
    environ = {"BASE_DIR": base, "MOUNTS": " data:/mnt:ro,\r", "JOB_DIR": slurm.dir / "job", "LOGDIR": slurm.dir / "l"}
    code, _, output = in_image(slurm, '"image.sqsh"\r', "cat", "/mnt/seen.txt", "mine.txt", **environ)
    assert (code, "mountedbase" in output) == (0, True), output
    assert json.loads((slurm.dir / "l/done.txt").read_text())["state"] == "succeeded"


def test_directories_may_be_given_as_the_container_sees_them(slurm, image):
    environ = {"MOUNTS": f"{slurm.dir}:/work", "BASE_DIR": "/work", "CURATOR_CLUSTER_MIN_NODES": 1}
    code, _, output = in_image(slurm, image, "sh", "-c", "pwd; exit 3", **environ)
    assert (code, "/work" in output.splitlines()) == (3, True), output
    slurm.ended("failed", 3)


@pytest.mark.parametrize(("broken", "writer"), [("n2", "n1"), ("n1", "n2")])
def test_a_container_that_fails_on_one_node_ends_the_job_at_once(slurm, image, broken, writer):
    code, _, output = in_image(slurm, image, "true", TESTBED_BROKEN_NODES=broken)
    assert (code, "failed to create container" in output, slurm.marker()["written_by"]) == (125, True, writer)
    slurm.ended("failed", 125, f"the task on {broken}", "its container did not start: mkdir: cannot create")


def test_a_job_may_go_on_without_a_node_whose_container_fails(slurm, image):
    content = {"num_nodes": 2, "run": "true", "cluster": {"min_nodes": 1}, "slurm": {"image": str(image)}}
    job = slurm.cli("submit", slurm.job_file(**content), "--wait", env={"TESTBED_BROKEN_NODES": "n2"})
    job.exits(0).says("The job goes on with 1 node")


def test_with_a_read_only_home_every_process_caches_in_scratch(slurm, image):
    script = """
        def cache():
            folders = [os.environ[name] for name in ("CUPY_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME")]
            for folder in folders:
                os.makedirs(folder, exist_ok=True)
            return all(folder.startswith("/host/") for folder in folders)
        client = Client()
        print("caches", cache(), client.run_on_scheduler(cache), set(client.run(cache).values()))
    """
    (slurm.dir / "home").mkdir(mode=0o555)
    slurm.prefix += ["env", f"HOME={slurm.dir}/home"]
    _, _, output = in_image(slurm, image, "python", slurm.script(script))
    assert "caches True True {True}" in output


def test_a_dask_in_the_home_directory_does_not_replace_the_images(slurm, image):
    packages = "lib/python3.11/site-packages"
    slurm.write(f"home/.local/{packages}/distributed/__init__.py", "raise SystemExit('from the home directory')")
    slurm.prefix += ["env", f"HOME={slurm.dir}/home"]
    _, _, output = in_image(slurm, image, "sh", "-c", "echo hidden=$PYTHONNOUSERSITE", CURATOR_CLUSTER_MODE="per-node")
    assert "hidden=" in output.splitlines()  # this image's own packages come first, so the user's may stay
    (slurm.dir / "out.txt").unlink()
    # Conda's Python reads the user's packages first.
    slurm.write(f"home/.local/{packages}/first.pth", "import sys, site; sys.path.insert(0, site.USER_SITE)")
    _, _, output = slurm.sbatch(
        "scripts/start-slurm.sh", "python", slurm.script("Client()"), env={"CONTAINER_IMAGE": image}
    )
    assert "ignoring the packages in ~/.local" in output
    assert "succeeded (exit code 0)" in output


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"image": "example.com/team/none:1"}, "team/none/manifests/1 returned error code: 404"),
        ({"mounts": ["/no/such:/data"]}, "failed to mount: /no/such at"),
        ({"mounts": ["/no/such:/data"], "container": "apptainer"}, "/no/such"),
        ({"image": "/no/such.sqsh"}, "there is no image /no/such.sqsh"),
    ],
    ids=["registry", "mount", "apptainer", "file"],
)
def test_a_container_that_starts_on_no_node_gives_the_runtimes_reason(slurm, image, section, words):
    file = slurm.job_file(num_nodes=2, run="true", slurm={"image": str(image), **section})
    slurm.cli("submit", file, "--wait").exits(125)
    assert re.match(f"the container did not start: .*{words}", slurm.status()["reason"])
    slurm.ended("failed", 125, words)


def test_so_does_that_of_the_job_script(slurm, image):
    _, job_id, _ = in_image(slurm, image, "true", MOUNTS="/no/such:/data")
    assert "the container did not start: enroot-mount: failed to mount: /no/such" in slurm.status(job_id)["reason"]

"""Vertex AI and SkyPilot: Google's real client and SkyPilot's real parser, against the fakes in support/fakes/."""

import base64
import json

import pytest
import yaml

from curator_cluster.errors import BadInput
from curator_cluster.protocol import credentials
from support import environments
from support.clouds import AS_LIST, AS_MAPPING, job_file, no_cluster_is_billing
from support.harness import until, until_exists
from support.job_files import request
from support.stores import UPPER, variables_for

ODD = 'it\'s $(HOME) $$ $$(HOME) `id` "q"\nnext'
SKY_TASK = """\
name: train
num_nodes: 2
resources:
  accelerators: v100:2
  use_spot: true
workdir: .
file_mounts:
  /data:
    source: gs://my-bucket/sets
    mode: MOUNT
setup: |
  pip install torch
  pip install -r requirements.txt
run: |
  python -m torch.distributed.launch --nnodes=$SKYPILOT_NUM_NODES --node_rank=$SKYPILOT_NODE_RANK train.py
"""


@pytest.mark.parametrize("platform", ["vertex", "skypilot"])
def test_the_example_runs_a_two_node_dask_job(cloud, platform):
    job = cloud.cli("submit", "examples/jobs/anywhere.yaml", "--on", platform, "--wait").exits(0)
    assert "8450 unique documents, from 2 nodes" in job.stdout
    cloud.ended("succeeded", 0)
    no_cluster_is_billing(cloud)
    assert not (cloud.job / "task.yaml").exists()


@pytest.mark.parametrize("platform", ["vertex", "skypilot"])
def test_stages_run_in_order_on_the_same_machines(cloud, platform):
    count = "python3 -c 'import distributed as d; print(\"workers:\", len(d.Client().nthreads()))'"
    stages = [
        {"name": "it's $(one)", "run": count, "cluster": {"workers": 2}},
        {"name": "two", "run": 'echo "[$ODD]"; exit 4', "envs": {"ODD": ODD}},
        {"name": "never", "run": "true"},
    ]
    file = job_file(cloud, num_nodes=2, stages=stages)
    said = cloud.cli("submit", file, "--on", platform, "--wait").exits(4).stdout
    assert "workers: 4" in said and ODD.partition("\n")[0] in said
    shown = [stage["state"] for stage in cloud.cli("status", "--json").json()["stages"]]
    assert shown == ["succeeded", "failed", "not run"]
    no_cluster_is_billing(cloud)


def test_a_job_refused_by_skypilot_and_two_regions_runs_once_in_the_third(cloud):
    cloud.vertex.regions = {"us-central1": "quota", "europe-west4": "quota"}
    words = ["submit", "examples/jobs/anywhere.yaml", "--on", "skypilot,vertex", "--wait"]
    job = cloud.cli(*words, env={"FAKE_SKY_FAULT": "full"}).exits(0)
    assert job.stdout.count("8450 unique documents") == 1
    assert cloud.vertex.ran == ["asia-east1"]
    refusals = job.stderr.partition("places that refused the job:\n")[2].splitlines()
    assert "skypilot: sky.exceptions.ResourcesUnavailableError" in refusals[0]
    assert "vertex us-central1: The following quota metrics" in refusals[1]
    assert "vertex europe-west4: The following quota metrics" in refusals[2]


def test_a_stock_out_and_a_long_queue_move_on_and_the_end_lists_all(cloud):
    cloud.vertex.regions = {"us-a1": "stock-out", "us-b1": "queue"}
    job = cloud.cli("submit", job_file(cloud, {"queue_timeout": 1}, run="true")).exits(125)
    assert "vertex us-a1: Resources are insufficient" in job.stderr.splitlines()[-3]
    assert "vertex us-b1: still queued after 1 s" in job.stderr.splitlines()[-2]
    assert [job["state"] for job in cloud.vertex.jobs.values()] == ["JOB_STATE_FAILED", "JOB_STATE_CANCELLED"]
    cloud.ended("failed", 125, "no place had room")


@pytest.mark.parametrize(
    ("how", "code", "ran"), [("late-start", 0, ["us-a1"]), ("lost-reply", 0, ["us-a1"]), ("lost-request", 125, [])]
)
def test_doubt_never_makes_two_jobs(cloud, how, code, ran):
    cloud.vertex.regions = {"us-a1": how}
    cloud.cli("submit", job_file(cloud, {"queue_timeout": 1}, run="true"), "--wait").exits(code)
    assert (cloud.vertex.creates, cloud.vertex.ran) == (["us-a1"], ran)


@pytest.mark.parametrize("order", ["vertex,skypilot", "skypilot,vertex"])
def test_the_commands_failure_keeps_its_code_and_never_fails_over(cloud, order):
    """Vertex AI would run the job again for 134. The output also imitates a lack of capacity."""
    run = f'printf %s "$ODD$EMPTY$TOKEN" >> {cloud.dir}/seen'
    run += "; echo ResourcesUnavailableError Resources are insufficient; exit 134"
    file = job_file(cloud, run=run, envs={"ODD": ODD, "EMPTY": ""}, secrets={"TOKEN": "!"})
    cloud.cli("submit", file, "--on", order, "--wait").exits(134)
    assert (cloud.dir / "seen").read_text() == ODD + "!"
    assert [job["error"]["message"][-12:] for job in cloud.vertex.jobs.values()] == ["status of 1."] * order.startswith(
        "v"
    )
    cloud.ended("failed", 134)
    no_cluster_is_billing(cloud)


@pytest.mark.parametrize("platform", ["vertex", "skypilot"])
def test_a_failed_setup_gives_its_code_and_leaves_nothing_billing(cloud, platform):
    file = job_file(cloud, num_nodes=2, setup="echo preparing\nexit 3", run="true")
    cloud.cli("submit", file, "--on", platform, "--wait").exits(3)
    cloud.ended("failed", 3, "setup")
    no_cluster_is_billing(cloud)


@pytest.mark.parametrize("platform", ["vertex", "skypilot"])
def test_status_logs_and_stop_work_without_wait(cloud, platform):
    cloud.cli("submit", job_file(cloud, run="echo going; sleep 999"), "--on", platform).exits(0)
    until(lambda: "going" in cloud.cli("logs").exits(0).stdout, "the command")
    assert cloud.cli("status", "--json").json()["state"] == "running"
    cloud.cli("stop").exits(0)
    cloud.ended("interrupted", 143)
    assert cloud.cli("logs").exits(0).stdout.count("going\n") == 1
    no_cluster_is_billing(cloud)


def test_buckets_appear_where_asked_and_can_hold_the_marker_and_the_secret(cloud):
    cloud.write("vertex/gcs/bucket/sets/a.txt", "from the bucket")
    cloud.write("vertex/gcs/bucket/secret", credentials.new_secret() + "\r\n")
    mounts = {
        "~/data": {"source": "gs://bucket/sets"},
        "~/copy": "gs://bucket/sets",
        "~/local.py": "examples/corpus.py",
    }
    cluster = {"mode": "per-node", "done_marker": "gs://bucket/done.json", "secret_file": "gs://bucket/secret"}
    file = job_file(
        cloud, num_nodes=2, file_mounts=mounts, cluster=cluster, run="cat ~/data/a.txt && rm ~/copy/a.txt ~/local.py"
    )
    assert cloud.cli("submit", file, "--wait").exits(0).stdout.count("from the bucket") == 2
    assert json.loads((cloud.dir / "vertex/gcs/bucket/done.json").read_text())["state"] == "succeeded"
    (sent,) = cloud.vertex.jobs.values()
    names = [entry["name"] for entry in sent["jobSpec"]["workerPoolSpecs"][0]["containerSpec"]["env"]]
    assert credentials.SECRET_VARIABLE not in names


@pytest.mark.parametrize(
    ("content", "platform"), [(AS_MAPPING, "vertex"), (AS_LIST, "skypilot")], ids=["mapping", "list"]
)
def test_a_vertex_file_runs_unchanged_on_either_platform(cloud, content, platform):
    file = cloud.write("config.yaml", content)
    job = cloud.cli("submit", file, "--on", platform, "--project", "p", "--wait").exits(5)
    assert "hello from /gcs/my-bucket/in" in job.stdout


def parsed_by_skypilot(cloud, content):
    shown = cloud.cli("submit", cloud.write("in.yaml", content), "--on", "skypilot", "--dry-run").exits(0).stdout
    cloud.start("sky", "parse", cloud.write("out.yaml", shown.encode())).exits(0)
    return yaml.safe_load(shown)


def test_a_vertex_file_converts_to_a_task_that_skypilot_accepts(cloud):
    task = parsed_by_skypilot(cloud, AS_MAPPING)
    machine = {"infra": "gcp", "cpus": "16+", "memory": "60+", "accelerators": "V100:2"}
    assert task["resources"] == {**machine, "image_id": "docker:example.com/train:1"}
    assert task["file_mounts"]["/gcs/my-bucket"] == {"source": "gs://my-bucket", "mode": "MOUNT"}
    assert task["envs"] == {"GREETING": "hello"}
    with pytest.raises(BadInput, match=r"has no containerSpec\.command"):
        request("skypilot", AS_MAPPING.replace("command: [sh, -c]", ""))


def test_a_skypilot_task_keeps_its_keys_and_converts_to_vertex_once_it_has_what_that_needs(cloud):
    from google.cloud import aiplatform_v1

    task = parsed_by_skypilot(cloud, SKY_TASK)
    assert task["resources"] == {"accelerators": "V100:2", "use_spot": True}
    assert task["file_mounts"]["/data"] == {"source": "gs://my-bucket/sets", "mode": "MOUNT"}
    with pytest.raises(BadInput, match=r"needs an image .* and a bucket to carry its workdir"):
        request("vertex", SKY_TASK)
    spec = yaml.safe_load(request("vertex", SKY_TASK + "vertex: {image: i, staging: 'gs://bucket'}").text)
    assert aiplatform_v1.CustomJobSpec.from_json(json.dumps(spec)).scheduling.strategy.name == "SPOT"
    machine = {"machineType": "n1-standard-8", "acceleratorType": "NVIDIA_TESLA_V100", "acceleratorCount": 2}
    assert [(pool["machineSpec"], pool["replicaCount"]) for pool in spec["workerPoolSpecs"]] == [(machine, 1)] * 2


def test_skypilots_python_runs_a_task_that_launches_torch(cloud):
    launch = "python -m torch.distributed.launch --use-env --nproc_per_node=1 --nnodes=$SKYPILOT_NUM_NODES"
    launch += ' --node_rank=$SKYPILOT_NODE_RANK --master_addr=$(echo "$SKYPILOT_NODE_IPS" | head -n1)'
    launch += " --master_port=$MASTER_PORT"
    task = "num_nodes: 2\nworkdir: examples\nsetup: |\n  cd ~\n  touch ready\n"
    task += f"run: |\n  ls ~/ready && {launch} all_reduce.py\n"
    environ = {"FAKE_SKY_PATH": f"{environments.build('torch')}:/usr/bin:/bin"}
    job = cloud.cli("submit", cloud.write("task.yaml", task), "--on", "skypilot", "--wait", env=environ)
    assert job.exits(0).stdout.count("of 2: the sum is 1") == 2


@pytest.mark.parametrize(("ending", "code"), [("true", 0), ("exit 7", 7)])
def test_secrets_and_the_key_reach_vertex_through_staging_and_are_removed_with_nobody_watching(cloud, ending, code):
    run = f'printf %s "$TOKEN" >> {cloud.dir}/seen-$RANK; touch {cloud.dir}/up-$RANK; {until_exists(cloud.dir / "go")}'
    cloud.cli("submit", job_file(cloud, num_nodes=2, run=f"{run}; {ending}", secrets={"TOKEN": ODD})).exits(0)
    until(lambda: len(list(cloud.dir.glob("up-*"))) == 2, "both nodes")
    assert [path.read_text() for path in cloud.dir.glob("seen-*")] == [ODD, ODD]
    (staged,) = cloud.dir.glob("vertex/gcs/bucket/s/*.secrets.json")
    key = json.loads(staged.read_text())[credentials.SECRET_VARIABLE]
    (sent,) = cloud.vertex.jobs.values()
    viewed = [entry["value"] for pool in sent["jobSpec"]["workerPoolSpecs"] for entry in pool["containerSpec"]["env"]]
    viewed += [base64.b64decode(viewed[-1]).decode(), json.dumps(sent), (cloud.job / "job.json").read_text()]
    assert not [one for one in viewed if key in one or "`id`" in one]
    cloud.write("go", "")
    until(lambda: sent["state"] in ("JOB_STATE_SUCCEEDED", "JOB_STATE_FAILED"), "the end")
    assert not staged.exists()
    cloud.cli("wait").exits(code)
    assert list(staged.parent.iterdir()) == []


@pytest.mark.parametrize("how", ["queue", "quota"])
def test_the_secrets_of_a_vertex_job_that_never_runs_are_removed_too(cloud, how):
    cloud.vertex.regions["us-a1"] = how
    file = job_file(cloud, {"regions": ["us-a1"]}, run="true", secrets={"TOKEN": "hunter2"})
    cloud.cli("submit", file).exits(0 if how == "queue" else 125)
    cloud.cli("stop").exits(0)
    assert list(cloud.dir.glob("vertex/gcs/bucket/s/*")) == []


@pytest.mark.parametrize("platform", ["vertex", "skypilot"])
def test_a_clouds_output_has_no_secret_of_setup_or_of_the_command(cloud, platform):
    file = job_file(cloud, setup='echo "setup $PIN"', run='echo "run $PIN"', secrets={"PIN": "hunter2"})
    job = cloud.cli("submit", file, "--on", platform, "--wait").exits(0).says("setup <PIN>").says("run <PIN>")
    assert "hunter2" not in job.output + cloud.logs()


def test_our_package_installs_and_runs_beside_skypilot(box):
    box.use(environments.build("skypilot"))
    box.start("python", "-m", "pip", "check").exits(0)
    box.cli("run", "--fork", "--workers", 1, "--", "true").exits(0)


def test_a_restarted_replica_does_not_run_a_failed_command_again(box):
    spec = {"cluster": {"chief": ["localhost:2222"]}, "task": {"type": "chief", "index": 0}}
    environ = {"CLUSTER_SPEC": json.dumps(spec), "CLOUD_ML_JOB_ID": "7"}
    for _ in range(2):
        box.cli("run", "--mode", "per-node", "sh", "-c", "echo ran >> runs; exit 3", env=environ).exits(3)
    assert (box.dir / "runs").read_text() == "ran\n"


def test_vertex_nodes_may_arrive_apart_under_a_name_that_resolves_late(slurm, testbed):
    cluster = {"workerpool0": ["primary-0:2222"], "workerpool1": ["worker-0:2222"]}
    environ = {
        "CURATOR_CLUSTER_SECRET": credentials.new_secret(),
        "CLOUD_ML_JOB_ID": "7",
        "BASE_JOB_DIR": "/scratch/late",
    }
    script = "print(*sorted(address.split(':')[1] for address in Client().nthreads()))"

    def node(host, pool):
        spec = {"cluster": cluster, "task": {"type": pool, "index": 0}, "open_ports": [3333]}
        slurm.prefix = [testbed.program, "on", host]
        return slurm.run(script, "--workers", 1, env={**environ, "CLUSTER_SPEC": json.dumps(spec)})

    worker = node("n2", "workerpool1")
    until(lambda: slurm.titled("dask-pool"), "the early node")
    primary = node("n1", "workerpool0").says("waiting for workerpool1-0 (rank 1) to arrive")
    testbed.damaged = True
    with (testbed.state / "hosts").open("a") as names:
        names.write("10.77.0.1 primary-0\n")
    assert primary.exits(0).stdout == "//10.77.0.1 //10.77.0.2\n"
    worker.exits(0)


@pytest.mark.parametrize("platform", ["vertex", "skypilot"])
def test_activate_reaches_setup_and_the_command(cloud, platform):
    content = {"envs": {"WHO": "it's me"}, "activate": 'export MARK="$WHO"', "setup": 'echo "setup: $MARK"'}
    file = job_file(cloud, **content, run='echo "run: $MARK"')
    cloud.cli("submit", file, "--on", platform, "--wait").exits(0).says("setup: it's me").says("run: it's me")


@pytest.mark.parametrize("platform", ["vertex", "skypilot"])
def test_map_shards_goes_from_bucket_to_bucket(cloud, bucket, platform):
    bucket.make()
    call = f"cc.map_shards(shutil.copyfile, '{bucket / 'in'}', '{bucket / 'out'}')"
    python = environments.build("dependencies-s3") / "python3"
    run = f'python3 -c "import curator_cluster as cc, shutil; print({call})"'
    envs = variables_for(bucket.proxy.url)
    file = job_file(
        cloud, num_nodes=2, run=run, activate=f"export PATH={python.parent}:$PATH", cluster={"workers": 1}, envs=envs
    )
    assert "done=6" in cloud.cli("submit", file, "--on", platform, "--wait").exits(0).stdout
    assert bucket.outputs() == {name: name for name in UPPER}

"""Vertex AI, Cloud Storage and Cloud Logging on loopback, at the level of their REST calls.

A job really runs: one process for each replica, with Vertex AI's variables and the buckets under /gcs.
"""

import contextlib
import json
import re
import subprocess
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from curator_cluster.machine.network import free_port

QUOTA = "The following quota metrics exceed quota limits: aiplatform.googleapis.com/custom_model_training_cpus"


class Vertex(ThreadingHTTPServer):
    """`regions` says how each behaves: quota, stock-out, preempted, queue, late-start, lost-reply or lost-request.

    `sets_start_early` gives a job its startTime while it is PENDING. `log_answers` are the statuses of the next
    answers about logs.
    """

    def __init__(self, folder, environ):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.environ = folder, {name: str(value) for name, value in environ.items()}
        self.regions, self.jobs, self.creates, self.ran, self.logs, self.replicas = {}, {}, [], [], [], {}
        self.sets_start_early, self.log_answers = False, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        (folder / "gcs").mkdir(parents=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def create(self, parent, body):
        region = parent.split("/")[-1]
        self.creates.append(region)
        how = self.regions.get(region)
        if how == "quota":
            return 429, {"error": {"code": 429, "message": QUOTA, "status": "RESOURCE_EXHAUSTED"}}
        if how == "lost-request":
            return None, None
        name = f"{parent}/customJobs/{len(self.jobs) + 1}"
        job = self.jobs[name] = {**body, "name": name, "state": "JOB_STATE_PENDING"}
        if self.sets_start_early:
            job["startTime"] = stamp()
        self.log(job, "service", textPayload="Waiting for job to be provisioned.")
        created = dict(job)
        if how == "preempted":  # between two looks
            job["startTime"] = stamp()
            self.log(job, "workerpool0-0", textPayload="working")
        if how in ("stock-out", "preempted"):
            job.update(
                state="JOB_STATE_FAILED",
                error={"code": 8, "message": f"Resources are insufficient in region: {region}"},
            )
        elif how not in ("queue", "late-start"):
            threading.Thread(target=self.run, args=[job], daemon=True).start()
        return (None, None) if how == "lost-reply" else (200, created)

    def log(self, job, task, **payload):
        labels = {"job_id": job["name"].split("/")[-1], "task_name": task}
        entry = {"timestamp": stamp(), "resource": {"labels": labels}, "insertId": uuid.uuid4().hex}
        self.logs.append({**entry, **payload})

    def log_page(self, request):
        if self.log_answers and (status := self.log_answers.pop(0)) != 200:
            return status, {"error": {"code": status, "message": "Quota exceeded for quota metric 'Read requests'"}}
        wanted = request["filter"]
        job_id, since = re.search(r'job_id="(\d+)"(?: AND timestamp>="(.*)")?', wanted).groups("")
        entries = [
            entry
            for entry in self.logs
            if entry["resource"]["labels"]["job_id"] == job_id and entry["timestamp"] >= since
            if 'task_name!="{task_name}"'.format(**entry["resource"]["labels"]) not in wanted
        ]
        start = int(request.get("pageToken", 0))
        end = start + request["pageSize"]
        return 200, {"entries": entries[start:end], **({"nextPageToken": str(end)} if end < len(entries) else {})}

    def cancel(self, job):
        if self.regions.get(job["name"].split("/")[3]) == "late-start":  # it got its machines just then
            self.run(job)
            return
        job["cancelled"] = True
        for replica in self.replicas.get(job["name"], ()):
            replica.terminate()
        if job["state"] == "JOB_STATE_PENDING":
            job["state"] = "JOB_STATE_CANCELLED"

    def run(self, job):
        self.ran.append(job["name"].split("/")[3])
        pools = job["jobSpec"]["workerPoolSpecs"]
        cluster = {f"workerpool{n}": ["localhost:2222"] * int(pool["replicaCount"]) for n, pool in enumerate(pools)}
        many = sum(map(len, cluster.values())) > 1
        spec = (
            {"cluster": cluster, "open_ports": [free_port("127.0.0.1")]}
            if many
            else {"cluster": {"chief": ["localhost:2222"]}}
        )
        members = [
            (kind, index, pool)
            for (kind, hosts), pool in zip(spec["cluster"].items(), pools, strict=True)
            for index in range(len(hosts))
        ]
        replicas = [
            self.start(job, {**spec, "task": {"type": kind, "index": index}}, pool)
            for kind, index, pool in members[::-1]
        ]
        self.replicas[job["name"]] = replicas
        job.update(state="JOB_STATE_RUNNING", startTime=job.get("startTime", stamp()))
        while replicas[-1].poll() is None and not any(replica.poll() for replica in replicas):
            time.sleep(0.05)
        code = next(filter(None, (replica.poll() for replica in replicas[::-1])), 0)
        for replica in replicas:
            replica.terminate()
            replica.wait()
            replica.reader.join()
        if code:
            job["error"] = {"code": 3, "message": f"The replica workerpool0-0 exited with a non-zero status of {code}."}
        job["state"] = "JOB_STATE_" + ("CANCELLED" if job.get("cancelled") else "FAILED" if code else "SUCCEEDED")

    def start(self, job, cluster_spec, pool):
        job_id, task = job["name"].split("/")[-1], "{type}-{index}".format(**cluster_spec["task"])
        home = self.folder / f"{job_id}-{task}"
        home.mkdir()
        environ = {**self.environ, "HOME": str(home), "TMPDIR": str(home), "CLOUD_ML_JOB_ID": job_id}
        environ["CLUSTER_SPEC"] = json.dumps(cluster_spec)

        def expand(value):  # as Kubernetes does
            return re.sub(r"\$\$|\$\((\w+)\)", lambda m: environ.get(m[1], m[0]) if m[1] else "$", value)

        container = pool["containerSpec"]
        for variable in container.get("env", ()):
            assert variable.get("value") and "'" not in variable["value"]
            environ[variable["name"]] = expand(variable["value"])
        words = list(map(expand, container["command"] + container.get("args", [])))
        mount = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mkdir -p /gcs && mount --bind "$0" /gcs && exec "$@"',
            self.folder / "gcs",
        ]
        replica = subprocess.Popen(
            [*mount, *words],
            cwd=home,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

        def read():
            with replica.stdout as lines:
                for line in lines:
                    payload = {"textPayload": line}
                    with contextlib.suppress(ValueError):
                        payload = {"jsonPayload": json.loads(line)} if line.startswith("{") else payload
                    self.log(job, task.replace("chief", "workerpool0"), **payload)

        replica.reader = threading.Thread(target=read, daemon=True)
        replica.reader.start()
        return replica


def stamp():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, jobs = urlsplit(self.path).path.removeprefix("/v1/"), self.server.jobs
        if name.endswith("/customJobs"):
            self.reply(200, {"customJobs": [job for key, job in jobs.items() if key.startswith(name)]})
        elif name in jobs:
            self.reply(200, jobs[name])
        else:
            self.reply(404, {"error": {"code": 404, "message": "not found"}})

    def do_DELETE(self):
        bucket, _, name = urlsplit(self.path).path.removeprefix("/storage/v1/b/").partition("/o/")
        try:
            (self.server.folder / "gcs" / bucket / unquote(name)).unlink()
            self.reply(200, {})
        except FileNotFoundError:
            self.reply(404, {"error": {"code": 404, "message": "No such object"}})

    def do_POST(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/upload/"):
            _, meta, data, _ = body.split(b"--" + self.headers.get_param("boundary").encode())
            target = (
                self.server.folder / "gcs" / path.split("/")[5] / json.loads(meta.partition(b"\r\n\r\n")[2])["name"]
            )
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data.partition(b"\r\n\r\n")[2][:-2])
            self.reply(200, {"name": target.name})
        elif path == "/v2/entries:list":
            self.reply(*self.server.log_page(json.loads(body)))
        elif path.endswith(":cancel"):
            self.server.cancel(self.server.jobs[path[len("/v1/") : -len(":cancel")]])
            self.reply(200, {})
        else:
            self.reply(*self.server.create(path[len("/v1/") : -len("/customJobs")], json.loads(body)))

    def reply(self, status, content):
        if status:
            data = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass

"""Real servers of object stores on loopback, and a bucket on one of them for each test.

MinIO and moto serve S3's protocol, Azurite Azure's, and gcp-storage-emulator Google's.
"""

import base64
import contextlib
import functools
import os
import socket
import subprocess
import tempfile
import uuid

import fsspec
import pytest

from support import environments
from support.harness import NO_CLOUD, until
from support.proxy import Proxy

KEY, SECRET = "testerkeyid", "plain words of a tester"
AZURE_KEY = base64.b64encode(b"a key for the tests only").decode()
KINDS = {"MinIO": "s3", "moto": "s3", "Azurite": "abfs", "Google's emulator": "gs"}
UPPER = {f"{index:02}.txt": f"{index:02}.TXT" for index in range(6)}  # what `run` makes of `Bucket.make`


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def command_of(kind, port, folder, host="127.0.0.1"):
    """With the variables that it needs. None of them may call its maker."""
    if kind == "MinIO":
        words = [environments.from_conda_forge("minio-server") / "minio", "server", "--quiet", "--address"]
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on", "HOME": folder}
        return [*words, f"{host}:{port}", f"{folder}/data"], {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            **quiet,
        }
    if kind == "Azurite":
        quiet = ["--silent", "--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
        words = [environments.azurite(), "--blobHost", host, "--blobPort", port, *quiet]
        return words, {"AZURITE_ACCOUNTS": f"tester:{AZURE_KEY}"}
    programs = environments.build("stores")
    if kind == "moto":
        return [programs / "moto_server", "--host", host, "--port", port], {}
    return [programs / "gcp-storage-emulator", "start", "--host", host, "--port", port, "--quiet", "--in-memory"], {}


@contextlib.contextmanager
def serving(kind):
    """Yields the port."""
    with tempfile.TemporaryDirectory(prefix="store-", dir="/var/tmp") as folder:
        words, variables = command_of(kind, port := free_port(), folder)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": folder}
        with subprocess.Popen(list(map(str, words)), env={**os.environ, **variables}, **quiet) as server:
            try:
                until(lambda: server.poll() is not None or is_listening(port), f"{kind} to start")
                assert server.poll() is None, f"{words} has ended"
                yield port
            finally:
                server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def options_for(kind, url):
    if KINDS[kind] == "s3":
        return {"key": KEY, "secret": SECRET, "endpoint_url": url}
    if KINDS[kind] == "gs":
        return {"token": "anon", "endpoint_url": url, "project": "tests"}
    account = f"DefaultEndpointsProtocol=http;AccountName=tester;AccountKey={AZURE_KEY}"
    return {"connection_string": f"{account};BlobEndpoint={url}/tester;"}


def variables_for(url):
    """The library's usual way to S3."""
    return {**NO_CLOUD, "AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


class Bucket:
    """The test reaches it directly, and `options` lead through a proxy, if the server is one for S3."""

    def __init__(self, kind, port):
        self.name, scheme, direct = f"b{uuid.uuid4().hex[:10]}", KINDS[kind], f"http://127.0.0.1:{port}"
        self.url, self.proxy = f"{scheme}://{self.name}", Proxy(port)
        self.options = options_for(kind, self.proxy.url if scheme == "s3" else direct)
        self.fs = fsspec.filesystem(scheme, use_listings_cache=False, **options_for(kind, direct))
        until(self._make, f"{kind} to make a bucket")

    def _make(self):
        with contextlib.suppress(OSError):  # MinIO listens before it is ready
            self.fs.mkdir(self.name)
            return True

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def put(self, name, content):
        self.fs.pipe_file(f"{self.name}/{name}", content if isinstance(content, bytes) else content.encode())

    def make(self, *names, folder="in"):
        names = names or [f"{index:02}.txt" for index in range(6)]
        self.fs.pipe({f"{self.name}/{folder}/{name}": name.encode() for name in names})

    def remove(self, name):
        self.fs.rm_file(f"{self.name}/{name}")

    def everything(self, folder=""):
        prefix = os.path.join(self.name, folder, "")
        keys = [key for key in self.fs.find(prefix) if key.startswith(prefix)]
        return {key[len(prefix) :]: self.fs.cat_file(key) for key in keys}

    def outputs(self, folder="out"):
        """With any work in progress that was left behind."""
        kept = (".shards/records/", ".shards/withdrawn/", ".shards/side-of-")
        return {name: data.decode() for name, data in self.everything(folder).items() if not name.startswith(kept)}

    def withdrawn(self, folder="out/.shards"):
        return sorted(data.decode() for data in self.everything(f"{folder}/withdrawn").values())

    def open_uploads(self):
        """MinIO lists those of all buckets, unless it is asked for one key."""
        keys = sorted({upload["Key"] for upload in self.fs.list_multipart_uploads(self.name)})
        asking = functools.partial(self.fs.call_s3, "list_multipart_uploads", Bucket=self.name)
        return [key for key in keys if asking(Prefix=key).get("Uploads")]


@pytest.fixture(scope="session")
def servers():
    """Starts each kind when a test first asks for it."""
    ports = {}

    def port_of(kind):
        if kind not in ports:
            ports[kind] = stack.enter_context(serving(kind))
        return ports[kind]

    with contextlib.ExitStack() as stack:
        yield port_of


@pytest.fixture
def bucket(request, servers):
    kind = getattr(request, "param", "MinIO")
    with contextlib.closing((made := Bucket(kind, servers(kind))).proxy):
        yield made


def on(*kinds):
    return pytest.mark.parametrize("bucket", kinds or list(KINDS), indirect=True)

"""Projects on disk, and what a job's record holds."""

import json
import subprocess
import tarfile

TOKEN = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ"  # made up, and in two parts so that no scanner takes it for a real one


def make(root, tree):
    """`tree` has each file's text, by its path."""
    for name, content in tree.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o755 if path.read_bytes().startswith(b"#!") else 0o644)
    return root


def git(root, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "safe.directory=*"]
    return subprocess.run(["git", *identity, *words], cwd=root, check=True, capture_output=True, text=True).stdout


def commit(root, *names):
    git(root, "init", "--quiet"), git(root, "add", *names or ["."]), git(root, "commit", "--quiet", "--message", "x")
    return git(root, "rev-parse", "HEAD").strip()


def entries(job):
    found = (json.loads(path.read_text()) for path in job.glob("record/stage-*.json"))
    return sorted(found, key=lambda entry: entry["started"])


def code_of(job, entry):
    with tarfile.open(job / "record" / entry["code"]["archive"]) as archive:
        return {member.name: archive.extractfile(member).read().decode() for member in archive}


def for_colleagues(job):
    """All bytes of the job's directory that are not its owner's alone."""
    return b"".join(path.read_bytes() for path in job.rglob("*") if path.is_file() and path.stat().st_mode & 0o044)

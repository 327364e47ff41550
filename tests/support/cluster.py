"""Runs a Python snippet that makes a `cc.Cluster`."""

from support.harness import LONG_PATIENCE, until
from support.scale import queue

IMPORTS = """
    import curator_cluster as cc, distributed, urllib.request
    def until(condition):
        deadline = time.monotonic() + 170
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)
    def slurm(*words):
        return subprocess.check_output(words, text=True).split()
    def jobs(*flags):
        return slurm("squeue", "--noheader", "--format=%i", *flags)
    def host():
        return os.uname()[1]
    def raised(call, *arguments, **keys):
        try:
            call(*arguments, **keys)
        except BaseException as error:
            return f"{type(error).__name__}: {error}"
        raise AssertionError(f"{call} has raised nothing")
"""


def python(box, script, **options):
    return box.start("python", box.script(IMPORTS + script), **options)


def ends_clean(slurm, user):
    """The script succeeds, and leaves no job, no process and no traceback."""
    assert "Traceback" not in user.exits(0, LONG_PATIENCE).output, user.output
    until(lambda: not queue(slurm), "an empty queue")
    slurm.assert_clean()
    return user

"""Runs a Python snippet that makes a `cc.Cluster`."""

IMPORTS = """
    import curator_cluster as cc, distributed, urllib.request
    def until(condition):
        deadline = time.monotonic() + 170
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)
"""


def python(box, script, **options):
    return box.start("python", box.script(IMPORTS + script), **options)

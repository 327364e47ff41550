"""Stages and `map_shards` scripts for the tests of pipelines."""

import textwrap

from support.harness import until_exists


def states(sandbox, job=None):
    return {one["name"]: one["state"] for one in sandbox.cli("status", *[job] * bool(job), "--json").json()["stages"]}


def logged(sandbox, name="log"):
    return (sandbox.dir / name).read_text().split() if (sandbox.dir / name).exists() else []


def step(name, then="", **keys):
    return {"name": name, "run": f"echo {name} >> log; {then}", **keys}


HOLD = until_exists("release")
SHARDS = """
    import curator_cluster as cc
    def clean(source, target):
        with open("starts", "a") as log:
            log.write(source.stem + "\\n")
        {body}
        target.write_text("whole")
        return {{"kept": 1}}
    pathlib.Path("in").mkdir(exist_ok=True)
    for index in range(60):
        if not (path := pathlib.Path(f"in/{{index:02}}.txt")).exists():
            path.touch()
    cc.map_shards(clean, "in", "out", {options})
    {after}
"""


def shards(body, options="", after=""):
    return SHARDS.format(body=textwrap.indent(body, " " * 8).strip(), options=options, after=after)

"""A script that reports which environment the command and the workers run in."""

import json

from support import environments

WHO = """
    import curator_cluster
    def who():
        return [sys.prefix, os.environ.get("MARK")]
    print("who", json.dumps([who(), Client().submit(who).result()]))
"""


def seen(job):
    (line,) = [line for line in job.exits(0).stdout.splitlines() if line.startswith("who ")]
    return json.loads(line[4:])


def activating(sandbox, **more):
    """The environment has Dask, but not this package."""
    home = environments.build("dependencies").parent
    sandbox.write("work/env.sh", f'. {home}/bin/activate\nexport MARK="$MARK and activated"\n')
    sandbox.script(WHO, "work/who.py")
    content = {"workdir": "work", "envs": {"MARK": "it's set"}, "activate": "source env.sh", "run": "python who.py"}
    return sandbox.job_file(**content, cluster={"workers": 1}, **more), [[str(home), "it's set and activated"]] * 2

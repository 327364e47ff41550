"""Runs a Python snippet that uses the API."""


def run(box, body):
    job = box.start("python", box.script(f"        import curator_cluster as cc\n{body}"))
    return job.exits(0)

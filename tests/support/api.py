"""What the tests of several folders share on this subject: api."""


def run(box, body):
    job = box.start("python", box.script(f"        import curator_cluster as cc\n{body}"))
    return job.exits(0)

"""What the tests of several folders share on this subject: same id."""

STAGES = [{"name": name, "run": f"echo {name} >> ran"} for name in ("one", "two")]

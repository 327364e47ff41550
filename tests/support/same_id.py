"""Two stages, for the tests of reused job ids."""

STAGES = [{"name": name, "run": f"echo {name} >> ran"} for name in ("one", "two")]

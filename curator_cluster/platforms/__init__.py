"""Where a job can run. `detect` serves `run`; each other module serves `submit` for one platform."""

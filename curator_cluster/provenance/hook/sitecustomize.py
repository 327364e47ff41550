"""Python imports this as it starts. That may be any Python which a job runs, so even Python 2 can read this file."""

import os
import sys


def _is_of_the_job():  # type: () -> bool
    """A Slurm job that the command has queued inherits our variables."""
    job_id = os.environ.get("CURATOR_CLUSTER_STEP", "").partition(".")[0]
    return bool(os.environ.get("CURATOR_CLUSTER_CODE")) and job_id == os.environ.get("SLURM_JOB_ID", job_id)


def _import_the_usual_one():  # type: () -> None
    ours = sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    try:
        __import__(__name__)
    except ImportError as error:
        if __name__ not in str(error):
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if _is_of_the_job() and hasattr(sys, "addaudithook"):  # from Python 3.8
        __import__("curator_cluster_pinned_code").install()
    _import_the_usual_one()

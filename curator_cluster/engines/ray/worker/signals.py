"""Importing this gives a Ray worker its signals back.

The raylet runs with the job's signals blocked, and a worker inherits that. So would every program that a task starts,
and `terminate()` could not end it. Ray installs its own handler for SIGTERM after this.
"""

import signal

from curator_cluster.engines.process import shield

shield([signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])

"""Running another program from a process that reaps all its children, as a node's agent does."""

import subprocess
import sys

REAPER = """
import threading
from curator_cluster import programs

def reap():
    while True:
        programs.reap()

threading.Thread(target=reap, daemon=True).start()
print([programs.call(["sh", "-c", f"exit {code}"], 100).returncode for code in range(20)])
"""


def test_a_call_gets_the_status_that_the_reaper_has_taken():
    assert subprocess.check_output([sys.executable, "-c", REAPER], text=True).strip() == str(list(range(20)))

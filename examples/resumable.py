"""Work that outlasts its time limit: it saves at the warning, exits non-zero, and resumes when requeued."""

import os
import signal
import sys
import time
from pathlib import Path

steps = int(sys.argv[1])
checkpoint = Path(os.environ["JOB_DIR"], "checkpoint")
done = int(checkpoint.read_text()) if checkpoint.exists() else 0
left = int(os.environ.get("CURATOR_CLUSTER_DEADLINE", 0)) - time.time()
print(f"starting at step {done}" + (f", with {left:.0f} s left" if left > 0 else ""), flush=True)

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # it waits until we look, between two steps
for step in range(done, steps):
    if signal.SIGUSR1 in signal.sigpending():
        checkpoint.write_text(str(step))
        sys.exit(f"warned; saved at step {step}")
    time.sleep(1)  # the work of one step
print(f"finished all {steps} steps")

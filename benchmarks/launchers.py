"""Starts one cluster with probe.py on it, by us or by a peer, and measures it from outside."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))  # for the testbed and its environments
DEADLINE = 3000
# The peers get no dashboard either, which would cost each of their workers an import of Bokeh.
QUIET = '--scheduler-file "$SCHEDULER_FILE" --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0'


def command(launcher, workers, threads):
    memory = "4GiB" if workers <= 2 else "1GiB"
    probe = f"python {shlex.quote(str(HERE / 'probe.py'))} {workers}"
    sized = f"--nworkers {workers} --nthreads {threads} --memory-limit {memory}"
    stock = f"dask scheduler {QUIET} --port 0 & dask worker {QUIET} {sized}"
    srun, cpus = "exec srun -N2", ",".join(map(str, os.sched_getaffinity(0)))
    ours = f"exec curator-cluster run --workers {workers} --threads {threads} --memory-limit {memory}"
    return {
        "ours": f"{ours} -- {probe}",
        "ours, TCP": f"{ours} --protocol tcp -- {probe}",
        "stock": f"{stock} & exec {probe}",
        "forkserver": f"export DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD=forkserver; {stock} & exec {probe}",
        "floor": f"python {shlex.quote(str(HERE / 'floor.py'))} {workers} & exec {probe}",
        "ours on Slurm": f"{srun} -c2 curator-cluster run --workers {workers // 2} -- python probe.py {workers}",
        # It needs two more tasks than workers. Slurm would then confine all of a node's to one CPU.
        "SLURMRunner": f"{srun} -n{workers + 2} -O taskset -c {cpus} python probe.py {workers} SLURMRunner",
    }[launcher]


class Cluster:
    def __init__(self, launcher, workers, prefix=(), bin_dir=Path(sys.executable).parent, threads=1):
        self.folder = Path(tempfile.mkdtemp(prefix="bench-", dir="/var/tmp"))
        self.folder.chmod(0o777)
        shutil.copy(HERE / "probe.py", self.folder)
        self.tag = uuid.uuid4().hex
        environ = {**os.environ, "PATH": f"{bin_dir}:{os.environ['PATH']}", "BENCH_TAG": self.tag}
        environ |= {"SCHEDULER_FILE": f"{self.folder}/s.json", "TMPDIR": str(self.folder)}
        environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process might compile all that it imports
        environ["PYTHONPATH"] = str(HERE.parent / "examples")
        words = ["timeout", str(DEADLINE), *map(str, prefix), "bash", "-c", command(launcher, workers, threads)]
        with (self.folder / "log").open("w") as log:
            began = time.time()
            self.process = subprocess.Popen(
                words,
                cwd=self.folder,
                env=environ,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.seconds = self._reply()["time"] - began

    def _reply(self):
        line = self.process.stdout.readline()
        if not line:
            log = (self.folder / "log").read_text()[-3000:]
            self.__exit__()
            raise RuntimeError(f"the cluster failed:\n{log}")
        return json.loads(line)

    def ask(self, request):
        print(request, file=self.process.stdin, flush=True)
        return self._reply()

    def end(self):
        """Seconds from the script's last line to the launcher's exit."""
        ended = self.ask("")
        self.process.wait()
        return time.time() - ended

    def processes(self, script=False):
        """All of the cluster's, with or without the script's own."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_script = process.cmdline()[1:2] == [str(HERE / "probe.py")]
                if process.environ().get("BENCH_TAG") == self.tag and (script or not is_script):
                    found.append(process)
        return found

    def memory(self):
        return sum(process.memory_full_info().pss for process in self.processes())

    def cpu_seconds(self, processes=None):
        """From the scheduler's own accounting, in nanoseconds: clock ticks are too coarse for idle workers."""
        total = 0
        for process in self.processes(script=True) if processes is None else processes:
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                with contextlib.suppress(OSError):
                    total += int((thread / "schedstat").read_text().split()[0])
        return total / 1e9

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while processes := self.processes(script=True):
            # multiprocessing's trackers go last, so that they can remove the semaphores.
            with contextlib.suppress(psutil.Error):
                rest = [p for p in processes if "resource_tracker" not in " ".join(p.cmdline())]
                for process in rest:
                    process.kill()
                psutil.wait_procs(rest or processes, timeout=0.2)
            self.process.poll()
        shutil.rmtree(self.folder, ignore_errors=True)

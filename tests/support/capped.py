"""Runs hostile inputs in a child process whose memory is capped."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from support.work import count_lines

HEADROOM = 200 << 20
needs_a_cap = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on a process's data")


def outcomes(path, timeout=600, unit="lines"):
    """Runs the file at `path`, which calls `report`. Gives each case's error, its message, and its cost.

    Tests take the cost in "lines" of Python executed, and benchmarks/limits.py takes it in CPU "seconds".
    """
    tests = str(Path(__file__).parents[1])
    code = f"import runpy, sys; sys.path.insert(0, {tests!r}); runpy.run_path({path!r}, None, '__main__')"
    command = [sys.executable, "-c", code, unit]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    assert done.returncode == 0, (done.stdout[-300:], done.stderr[-2000:])
    return {name: rest for name, *rest in map(json.loads, done.stdout.splitlines())}


def report(cases, run, headroom=HEADROOM):
    """Calls `run` with each of `cases`, under the cap and off the main thread, where no signal could stop it."""
    import resource

    from ggjit.errors import Error

    def attempt(case):
        try:
            run(case)
        except Error as error:
            return type(error).__name__, str(error)
        return None, ""

    def each():
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        limit = (int(status["VmData"].split()[0]) << 10) + headroom
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        for name, case in cases.items():
            if sys.argv[-1] == "seconds":
                start = time.process_time()
                outcome, cost = attempt(case), time.process_time() - start
            else:
                outcome, cost = count_lines(attempt, case)
            print(json.dumps([name, *outcome, cost]), flush=True)

    thread = threading.Thread(target=each)
    thread.start()
    thread.join()

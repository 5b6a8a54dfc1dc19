"""Running cases in a process of their own, which may grow by only so much."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

HEADROOM = 200 << 20
needs_a_cap = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on a process's data")


def outcomes(path, timeout=120):
    """Runs the file at `path`, which calls `report`. Gives each case's error, its message, and its CPU seconds."""
    tests = str(Path(__file__).parents[1])
    code = f"import runpy, sys; sys.path.insert(0, {tests!r}); runpy.run_path({path!r}, None, '__main__')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=timeout, check=False)
    assert done.returncode == 0, (done.stdout[-300:], done.stderr[-2000:])
    return {name: rest for name, *rest in map(json.loads, done.stdout.splitlines())}


def report(cases, run, headroom=HEADROOM):
    """Calls `run` with each of `cases`, under the cap and off the main thread, where no signal could stop it."""
    import resource

    from ggjit.errors import Error

    def each():
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        limit = (int(status["VmData"].split()[0]) << 10) + headroom
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        for name, case in cases.items():
            start, kind, message = time.process_time(), None, ""
            try:
                run(case)
            except Error as error:
                kind, message = type(error).__name__, str(error)
            print(json.dumps([name, kind, message, time.process_time() - start]), flush=True)

    thread = threading.Thread(target=each)
    thread.start()
    thread.join()

"""ik_llama.cpp, driven through its llama-bench."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

TRIES = 4  # for each round


class IkPeer:
    """One llama-bench that repeats a test, and is paused after each result, so that it loads and repacks only once.

    Its other settings are its defaults, which include flash attention. It makes a new context for each result, and
    warms that up with one token.
    """

    def __init__(self, program: Path, path: Path, threads: int, test: str, tokens: int, rounds: int) -> None:
        counts = ",".join([str(tokens)] * (TRIES * rounds))
        sizes = ["-p", counts, "-n", "0"] if test == "prompt" else ["-p", "0", "-n", counts]
        command = [program.absolute(), "-m", path, "-t", str(threads), "-rtr", "1", "-r", "1", "-o", "json", *sizes]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        self._process.send_signal(signal.SIGSTOP)
        self._path = path

    def seconds(self) -> float | None:
        """The time of one more test, or None if ik_llama.cpp cannot run this file."""
        if self._process.returncode is not None:
            return None
        resumed = time.perf_counter()
        self._process.send_signal(signal.SIGCONT)
        for line in self._process.stdout:
            if '"samples_ns"' in line:
                seconds = json.loads(line.partition(":")[2].strip(" ,\n"))[0] / 1e9
                if seconds < time.perf_counter() - resumed:  # or else its clock had started before it was paused
                    self._process.send_signal(signal.SIGSTOP)
                    return seconds
        print(f"ik_llama.cpp gave no result for {self._path.name} (exit code {self._process.wait()})", file=sys.stderr)
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

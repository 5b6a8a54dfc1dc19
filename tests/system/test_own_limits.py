"""Limits on a process's own memory, each set in a child."""

import subprocess
import sys

import pytest
from support.capped import needs_a_cap

pytestmark = needs_a_cap
MIB = 1 << 20
PRELUDE = """
import re, resource, threading
from ggjit.system import machine, process
used = int(re.search(r"{}:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.{}, (used + (400 << 20),) * 2)
"""


def free_after(code, field, limit):
    script = f"{PRELUDE.format(field, limit)}{code}\nprint(machine.free_memory())"
    return int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)


@pytest.mark.parametrize("limit", [("VmSize", "RLIMIT_AS"), ("VmData", "RLIMIT_DATA")])
def test_free_memory_is_within_the_limit(limit):
    assert 380 * MIB < free_after("", *limit) <= 400 * MIB


def test_threads_take_little_of_a_limited_address_space():
    code = """
threading.stack_size(1 << 20)
for _ in range(4):
    assert process.start_thread(threading.Thread(target=threading.Event().wait, daemon=True))
"""
    assert free_after(code, "VmSize", "RLIMIT_AS") > 380 * MIB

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


def test_a_cache_s_first_buffers_go_back_to_the_system():
    """Or growing would take more than it has checked for, and leave no room to shrink."""
    code = """
import numpy as np
from ggjit.backends import get_device
from ggjit.dtypes import F32
from ggjit.runtime.cache_buffers import CacheBuffers, CacheSpec
np.empty(16 << 20, np.uint8)  # malloc now serves smaller blocks from its heap
memory = CacheBuffers({CacheSpec(str(n), "pages", (1 << 16,), F32): get_device("cpu") for n in range(8)})
later, before = np.empty(4 << 20, np.uint8), machine.free_memory()
memory.resize("pages", 24, True)
assert before - machine.free_memory() < 21 << 20  # 16 MiB of new pages, and a spare of 4
"""
    free_after(code, "VmSize", "RLIMIT_AS")


def test_a_cache_shrinks_when_no_memory_is_left():
    code = """
from ggjit.backends import get_device
from ggjit.dtypes import F32
from ggjit.runtime.cache_buffers import CacheBuffers, CacheSpec
memory = CacheBuffers({CacheSpec(str(n), "pages", (1 << 16,), F32): get_device("cpu") for n in range(8)})
memory.resize("pages", 64, True)
rest = machine.map_memory(machine.free_memory() - (2 << 20), huge=False)
memory.resize("pages", 16, False)
"""
    assert free_after(code, "VmSize", "RLIMIT_AS") > 90 * MIB

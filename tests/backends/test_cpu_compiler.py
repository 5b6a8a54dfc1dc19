import subprocess
import sys

import pytest

REPEATED = """
import resource
import ggjit as gg
from ggjit.backends.cpu.target import Target

assemble, calls = Target.assemble, []
Target.assemble = lambda *given: calls.append(given) or assemble(*given)
gg.soft_max(gg.tensor([[1.0, 2.0]])).numpy()
for _ in range(2):
    for _ in range(25):
        assemble(*max(calls, key=lambda given: len(given[1])))
    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_compiling_leaves_no_memory_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path))
    before, after = map(int, subprocess.check_output([sys.executable, "-c", REPEATED]).split())
    assert after - before < 2 << 20

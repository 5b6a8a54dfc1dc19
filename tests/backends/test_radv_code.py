"""What Mesa's compiler for AMD's cards makes of a layer with Llama 3.1 8B's shapes. It needs no card."""

import os
import re
import subprocess
import sys

import pytest

COMPILING = """
from unittest.mock import MagicMock
from ggjit.backends import get_device
from ggjit.backends.vulkan import api, commands, physical, runtime
from ggjit.graph import self_test
from support import compiled_only

# The driver has no memory, no fences, and no results to test.
runtime.Commands = runtime.VulkanDevice.allocate = MagicMock()
runtime.check_loops, self_test.verified_caps = lambda device: device, lambda device, caps, *_: caps
physical.physical_devices()[0].kind = "software"
device, pushed = get_device("vulkan"), api.packed("III", physical.COMPUTE_STAGE, 0, commands.PUSHED.size)
layout = api.info("PipelineLayoutCreateInfo", "IIPIP", 0, 0, 0, 1, pushed)
device.commands.layout = device.gpu.vk.get("CreatePipelineLayout", device.handle, layout, 0)
program = compiled_only.layer("q4_k", "vulkan", attn_v="q6_k", ffn_down="q6_k")
for tokens in (1, 16, 512):
    for kernel, _ in compiled_only.launched(program, tokens):
        device.compile(kernel)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["navi21", "navi31"])  # RDNA 2, and RDNA 3 with matrix tiles
def test_every_kernel_compiles_and_spills_nothing(family):
    if not (driver := os.environ.get("RADV_ICD")):
        pytest.skip("RADV_ICD does not name the radeon_icd.json of Mesa 25.0")
    settings = {"VK_ICD_FILENAMES": driver, "RADV_FORCE_FAMILY": family, "RADV_DEBUG": "shaderstats,nocache"}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", COMPILING], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    spills = re.findall(r"Scratch size: (\d+)", done.stderr)
    assert len(spills) > 10
    assert set(spills) == {"0"}

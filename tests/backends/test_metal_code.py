"""The SPIR-V that wgpu makes of our WGSL is valid, and SPIRV-Cross can put it in Metal's language.

wgpu's own Metal back end is only in its macOS build, so neither that nor Apple's compiler is run.
"""

import os
import shutil
import subprocess
import sys

import pytest
from support import devices, tiny

from ggjit.backends import get_device

# A prompt and generated tokens reach each batch size's matmul and attention, and the ranking of logits.
PROGRAM = """
import sys
import ggjit as gg

folder, device = sys.argv[1:]
for quant in ("q4_k_m", "f16"):
    with gg.load(folder, quant, device, draft=None) as model:
        model.generate(list(range(40)), 2, temperature=0, ignore_eos=True)
x = gg.tensor([1, 2, 3], "i64", device)
(x * x - 2**40).numpy()
"""


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("has_dot", [True, False])
def test_a_models_shaders_are_valid_and_translate_to_metal(has_dot, tmp_path):
    name = devices.need("webgpu" if has_dot else "webgpu/no-dot")
    if "llvmpipe" not in get_device(name).info().hardware:
        pytest.skip("the shaders are taken from lavapipe")
    if not (shutil.which("spirv-val") and shutil.which("spirv-cross")):
        devices.absent("Debian's spirv-tools and spirv-cross are not installed")
    (dump := tmp_path / "shaders").mkdir()
    settings = {**os.environ, "MESA_SPIRV_DUMP_PATH": str(dump), "MESA_SHADER_CACHE_DISABLE": "true"}
    output(sys.executable, "-c", PROGRAM, tiny.build(tmp_path / "model", "wide"), name, env=settings)
    shaders, with_dots = sorted(dump.iterdir()), 0
    for shader in shaders:
        output("spirv-val", "--target-env", "vulkan1.3", shader)
        if "OpSDot" in output("spirv-dis", shader):  # which Debian 12's SPIRV-Cross does not know
            with_dots += 1
            continue
        metal = output("spirv-cross", "--msl", "--msl-version", "20400", shader)
        assert "kernel void" in metal
        assert "unimplemented op" not in metal
        assert "double" not in metal  # Metal has none
    assert len(shaders) > 20
    assert bool(with_dots) == has_dot

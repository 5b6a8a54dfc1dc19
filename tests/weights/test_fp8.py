"""FP8 checkpoints in each publisher's layout, against the same weights decoded by ml_dtypes and NumPy."""

import json

import ml_dtypes
import numpy as np
import pytest
from support import tiny, variants

import ggjit as gg
from ggjit import convert
from ggjit.weights.convert import open_model

E4M3, E5M2, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu
KINDS = {
    E4M3: "F8_E4M3",
    E5M2: "F8_E5M2",
    E8M0: "F8_E8M0",
    ml_dtypes.bfloat16: "BF16",
    np.float32: "F32",
    np.uint8: "U8",
}
WHOLE = 1 << 10
BLOCKS = {"quant_method": "fp8", "weight_block_size": [48, 48]}  # which divides neither 64 nor 160
FLOAT8 = {"type": "float", "num_bits": 8}


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def write(path, arrays):
    entries, data = {}, b""
    for name, array in arrays.items():
        place = [len(data), len(data) + array.nbytes]
        entries[name] = {"dtype": KINDS[array.dtype.type], "shape": array.shape, "data_offsets": place}
        data += array.tobytes()
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def build(tmp_path, config, block, kind=E4M3, scale=np.float32, suffix="_scale_inv", shaped=None, variant="qwen3moe"):
    """The FP8 checkpoint and the decoded one."""
    stored, decoded = variants.arrays(variant), variants.arrays(variant)
    for name in [name for name in stored if "_proj" in name and stored[name].ndim > 1]:
        x, random = stored[name], np.random.RandomState(len(name))
        grid = (*x.shape[:-2], *(-(-size // step) for size, step in zip(x.shape[-2:], block, strict=True)))
        scales = (random.uniform(0.002, 0.02, grid)).astype(E8M0 if scale is np.uint8 else scale)
        spread = scales.astype(np.float32)[..., np.arange(x.shape[-2]) // block[0], :]
        spread = spread[..., np.arange(x.shape[-1]) // block[1]]
        stored[name] = np.clip(x / spread, -448, 448).astype(kind)
        decoded[name] = stored[name].astype(np.float32) * spread
        stored[name + suffix] = np.asarray((shaped or np.asarray)(scales.view(scale)))
        stored[name.removesuffix("weight") + "input_scale"] = np.ones((), np.float32)
    folders = [variants.build(tmp_path / each, variant) for each in ("fp8", "decoded")]
    for folder, arrays in zip(folders, (stored, decoded), strict=True):
        write(folder / "model.safetensors", arrays)
    tiny.write_json(folders[0] / "config.json", variants.everything()[variant].config | {"quantization_config": config})
    return folders


LAYOUTS = {
    "deepseek": (BLOCKS, (48, 48)),
    "ue8m0": (BLOCKS | {"scale_fmt": "ue8m0"}, (48, 48), E4M3, E8M0),
    "mxfp8": ({"quant_method": "mxfp8"}, (1, 32), E4M3, np.uint8),
    "e5m2": (BLOCKS | {"fmt": "e5m2"}, (48, 48), E5M2),
    "mistral": ({"quant_method": "fp8"}, (WHOLE, WHOLE), E4M3, ml_dtypes.bfloat16, "_scale_inv", np.squeeze),
    "channels": (compressed(**FLOAT8), (1, WHOLE), E4M3, ml_dtypes.bfloat16, "_scale"),
    "compressed-blocks": (compressed(**FLOAT8, block_structure=[24, 48]), (24, 48), E4M3, np.float32, "_scale"),
    "modelopt-channels": (None, (1, WHOLE), E4M3, np.float32, "_scale", np.ravel),
    "modelopt-unnamed": ({"quant_algo": "FP8"}, (WHOLE, WHOLE), E4M3, np.float32, "_scale", np.squeeze),
    "modelopt-blocks": (
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"},
        *((32, 32), E4M3, np.float32, "_scale", lambda scales: scales[:, None, :, None]),
    ),
}


@pytest.mark.parametrize(
    "layout",
    [pytest.param(name, marks=[pytest.mark.exhaustive, pytest.mark.slow] * (name != "deepseek")) for name in LAYOUTS],
)
def test_each_layout_decodes_exactly(tmp_path, layout):
    ours, theirs = (open_model(folder, "f32").tensors for folder in build(tmp_path, *LAYOUTS[layout]))
    assert list(ours) == list(theirs)
    for name in ("blk.1.attn_q.weight", "blk.1.ffn_down_exps.weight"):
        np.testing.assert_array_equal(ours[name].numpy(), theirs[name].numpy())


@pytest.mark.exhaustive
@pytest.mark.slow
def test_by_default_it_runs_and_converts_as_f16(tmp_path):
    fp8, decoded = build(tmp_path, BLOCKS, (48, 48), variant="deepseek-v3")
    converted = convert(fp8, tmp_path / "model.gguf")
    assert gg.GGUF(converted).infos["blk.1.ffn_down_exps.weight"].type == "f16"
    ours, again, expected = (gg.load(each, threads=1).logits(tiny.IDS) for each in (fp8, converted, decoded))
    assert max(variants.error(ours, expected), variants.error(again, expected)) < variants.TOLERANCE


@pytest.mark.parametrize(
    ("config", "suffix", "message"),
    [
        ({"quant_method": "fp8"}, "_scale_inv", r"shape \(128, 64\), which \(3, 2\) scales do not cover$"),
        (BLOCKS | {"weight_block_size": [128, 128]}, "_scale_inv", r"in blocks of \(128, 128\)"),
        (BLOCKS | {"weight_block_size": [0, 48]}, "_scale_inv", "weight_block_size"),
        (BLOCKS, "_other", "F8_E4M3, but has no scale"),
        (compressed(type="int", num_bits=4), "_scale", "int4"),
        (compressed(**FLOAT8) | {"transform_config": {"config_groups": {}}}, "_scale", "transform_config"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "_scale", "NVFP4"),
    ],
)
def test_what_cannot_be_decoded_is_named(tmp_path, config, suffix, message):
    with pytest.raises(gg.Error, match=message):
        open_model(build(tmp_path, config, (48, 48), suffix=suffix)[0])

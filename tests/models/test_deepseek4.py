"""DeepSeek-V4's checkpoints as they are published: no prefix on the names, and experts in FP4."""

import numpy as np
import pytest
from support import tiny, variants

import ggjit as gg
from ggjit.weights.checkpoint import map_config
from ggjit.weights.convert import open_model

NAME = "deepseek-v4"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def test_the_published_layout_gives_the_same_tensors(tmp_path):
    random, stored, decoded = np.random.RandomState(0), {}, variants.arrays(NAME)
    for name, array in decoded.items():
        own = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        stored[own := own.replace("attn.norm", "attn.kv_norm")] = array
        if ".experts." in name:
            codes, exponents = random.randint(0, 16, array.shape), random.randint(120, 125, array[:, ::32].shape)
            stored[own] = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8)
            stored[own.replace(".weight", ".scale")] = exponents.astype(np.uint8)
            decoded[name] = E2M1[codes] * 2.0 ** (exponents.repeat(32, 1) - 127)
    stored["mtp.0.norm.weight"], stored["layers.0.ffn.gate.bias"] = np.ones(64), np.ones(12)
    files = []
    for folder, arrays in ((tmp_path / "published", stored), (tmp_path / "saved", decoded)):
        tiny.write_safetensors(variants.build(folder, NAME) / "model.safetensors", arrays)
        files.append(open_model(folder).tensors)
    assert files[0].keys() == files[1].keys()
    assert files[0]["blk.1.ffn_up_exps.weight"].dtype == "mxfp4"
    for name in files[0]:
        np.testing.assert_array_equal(files[0][name].numpy(), files[1][name].numpy())


@pytest.mark.parametrize(
    "change",
    [{"scoring_func": "sigmoid"}, {"compress_ratios": [4, 8, 0]}, {"mlp_layer_types": ["moe", "dense", "moe"]}],
)
def test_other_arithmetic_is_refused(tmp_path, change):
    tiny.write_json(tmp_path / "config.json", variants.everything()[NAME].config | change)
    with pytest.raises(gg.Error, match=next(iter(change))):
        map_config(tmp_path)

"""What the encoders' tiny variants leave out."""

import numpy as np
import pytest
from support import tiny, variants
from support.variants import IDS, TOLERANCE, bert

import ggjit as gg
from ggjit.weights.convert import open_model


def nomic_with_experts(folder):
    """The tiny nomic-bert, with biases, without gates, and with experts in its second layer."""
    file, random = open_model(variants.build(folder, "nomic-bert")), np.random.RandomState(0)
    tensors = {name: x for name, x in file.tensors.items() if "ffn_gate" not in name and "blk.1.ffn" not in name}
    shapes = {"0.ffn_up.bias": (160,), "0.ffn_down.bias": (64,), "0.attn_qkv.bias": (192,), "1.attn_output.bias": (64,)}
    shapes |= {"1.ffn_gate_inp.weight": (4, 64), "1.ffn_up_exps.weight": (4, 160, 64)}
    shapes |= {"1.ffn_down_exps.weight": (4, 64, 160)}
    tensors |= {f"blk.{name}": gg.tensor(random.normal(0, 0.15, shape), "f32") for name, shape in shapes.items()}
    keys = {**file.metadata, "general.architecture": "nomic-bert-moe"}
    keys |= {"nomic-bert.moe_every_n_layers": 2, "nomic-bert.expert_count": 4, "nomic-bert.expert_used_count": 2}
    del keys["nomic-bert.hidden_activation"]
    gg.save_gguf(folder / "moe.gguf", tensors, {key.replace("bert.", "bert-moe."): x for key, x in keys.items()})
    return folder / "moe.gguf"


@pytest.mark.exhaustive
@pytest.mark.slow
def test_nomic_bert_with_experts(tmp_path):
    """The expected values are benchmarks/peer.py's `embedding(path, IDS, pooled=False)[::20, ::16]`."""
    expected = [
        [0.8882, -0.2209, -1.0439, 0.7777],
        [1.1571, -0.1003, -1.4322, 1.4344],
        [0.472, -0.4266, -1.2487, 1.3811],
        [1.0443, -0.1235, -1.4222, 0.9852],
    ]
    with gg.load(nomic_with_experts(tmp_path), device="cpu", threads=1) as model:
        assert variants.error(model.hidden_states(IDS, -1)[0, ::20, ::16], np.array(expected)) < TOLERANCE


def test_nomic_berts_first_config_means_the_same(tmp_path):
    folder = variants.build(tmp_path, "nomic-bert")
    expected = open_model(folder).metadata
    later = {*bert.BERT, "rope_parameters"} - {"architectures", "model_type", "vocab_size", "type_vocab_size"}
    tiny.write_json(folder / "config.json", {key: x for key, x in bert.NOMIC.items() if key not in later})
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    tiny.write_json(folder / "modules.json", listed)
    (folder / "1_Pooling").mkdir()
    tiny.write_json(folder / "1_Pooling" / "config.json", {"pooling_mode": "mean"})
    assert open_model(folder).metadata.items() > expected.items()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nomic-bert", {"prenorm": True}),
        ("nomic-bert", {"rotary_emb_fraction": 0.5}),
        ("nomic-bert", {"moe_every_n_layers": 2}),
        ("modern-bert", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}),
        ("xlm-roberta", {"position_embedding_type": "relative_key"}),
        ("distilbert", {"activation": "mish"}),
    ],
)
def test_a_setting_that_ggjit_lacks_is_named(tmp_path, name, changes):
    tiny.write_json(variants.build(tmp_path, name) / "config.json", variants.everything()[name].config | changes)
    with pytest.raises(gg.UnsupportedError, match=next(iter(changes))):
        open_model(tmp_path)

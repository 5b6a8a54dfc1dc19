"""Each key and tensor of a GGUF file is followed, refused by name, or harmless."""

import functools
import re

import numpy as np
import pytest
from support import variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit import convert
from ggjit.backends import get_device
from ggjit.runtime.executor import BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model

pytestmark = pytest.mark.xdist_group("models")
ARCHITECTURES = (
    "llama3 mixtral bert gpt2 qwen2 qwen3 qwen3moe qwen35 qwen35moe deepseek-v3 zaya1 gemma3 phi3-long gpt-oss"
)
CHANGING = {
    "never_heard_of": 0,
    "attention.clamp_kqv": 8.0,
    "attention.max_alibi_bias": 8.0,
    "attention.temperature_scale": 0.1,
    "attention.rope_pattern": [True, False],
    "attn_logit_softcapping": 50.0,
    "logit_scale": 0.25,
    "embedding_scale": 12.0,
    "residual_scale": 0.2,
    "hidden_activation": "relu",
    "decision.type": "choice",
}
# What converters have written over the years, and keys at the values that change nothing.
HARMLESS = {
    "vocab_size": 320,
    "tensor_data_layout": "Meta AI original pth",
    "rope.scaling.finetuned": True,
    "use_parallel_residual": True,
    "attention.head_dim": 32,
    "attn_logit_softcapping": 0.0,
    "logit_scale": 1.0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "classifier.output_labels": ["LABEL_0"],
    "rope.dimension_sections": [2, 1, 1, 0],
    "vision.block_count": 27,
    "swiglu_clamp_exp": [0.0, 0.0],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return functools.cache(lambda name: open_model(variants.build(tmp_path_factory.mktemp(name), name)))


def network(file, keys=(), tensors=(), others=(), repack=False):
    own = {f"{file.metadata['general.architecture']}.{key}": value for key, value in dict(keys).items()}
    changed = ModelFile(file.metadata | own | dict(others), {**file.tensors, **dict(tensors)})
    return load_network(changed, get_device("cpu"), repack)


def error(name, built):
    logits = LocalExecutor(built, 1)([BatchEntry(SequenceState(), IDS, len(IDS))])
    return variants.error(variants.sample(logits), variants.reference(name)["logits"])


@pytest.mark.parametrize("name", ARCHITECTURES.split())
def test_every_architecture_refuses_what_it_does_not_read(files, name):
    network(files(name), HARMLESS)
    with pytest.raises(gg.UnsupportedError, match=r"\.never_heard_of"):
        network(files(name), {"never_heard_of": 0})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *(("llama3", *item) for item in CHANGING.items()),
        ("llama3", "attention.scale", 0.5),
        ("llama3", "final_logit_softcapping", 30.0),
        ("llama-yarn", "rope.scaling.yarn_ext_factor", 0.5),
        ("llama-yarn", "rope.scaling.yarn_log_multiplier", 1.0),
        ("mistral", "rope.freq_base_swa", 100.0),
        ("mixtral", "expert_gating_func", 2),
        ("mixtral", "expert_weights_scale", 2.5),
        ("mixtral", "expert_weights_norm", False),
        ("qwen3moe", "expert_group_count", 2),
        ("qwen3", "attention.sliding_window", 8),
        ("qwen35", "ssm.v_head_reordered", False),
        ("gemma3", "embedding_scale", 1.0),
        ("gemma3", "hidden_activation", "silu"),
        ("gpt2", "hidden_activation", "silu"),
        ("deepseek-v3", "attention.scale", 0.5),
        ("bert", "pooling_type", 4),
    ],
)
def test_a_key_that_would_change_the_answer_is_named(files, name, key, value):
    with pytest.raises(gg.UnsupportedError, match=re.escape(key)):
        network(files(name), {key: value})


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama3", {"expert_count": 0, "expert_used_count": 0, "attention.scale": float(np.float32(32**-0.5))}),
        ("llama3", {"rope.scaling.original_context_length": 8192, "attention.layer_norm_epsilon": 1e-5}),
        ("llama-yarn", {"rope.scaling.yarn_ext_factor": 1.0}),
        ("mixtral", {"expert_gating_func": 1, "expert_group_count": 1, "expert_group_used_count": 1}),
        ("qwen3", {"attention.sliding_window": 32768, "attention.causal": True}),
        ("gemma3", {"embedding_scale": 8.0, "hidden_activation": "gelu_pytorch_tanh"}),
        ("bert", {"hidden_activation": "gelu"}),
        ("bert", {"pooling_layer": True}),
        ("qwen3moe", {"expert_shared_feed_forward_length": 0}),
    ],
)
def test_keys_that_change_nothing_are_not_refused(files, name, keys):
    assert len(network(files(name), keys).layers) == (6 if name == "gemma3" else 2)


@pytest.mark.parametrize(
    ("name", "tensor"), [("bert", "cls.weight"), ("qwen3", "cls.norm.weight"), ("llama3", "blk.0.attn_q.scale")]
)
def test_an_unread_tensor_is_named(files, name, tensor):
    with pytest.raises(gg.UnsupportedError, match=re.escape(tensor)):
        network(files(name), tensors={tensor: gg.tensor(np.ones((1, 64), np.float32))})


def test_convert_takes_a_file_that_cannot_be_loaded(files, tmp_path):
    file, keys = files("bert"), {"bert.pooling_type": 4, "bert.new": 1, "prism.new": 2}
    gg.save_gguf(tmp_path / "in.gguf", file.tensors, file.metadata | keys)
    assert gg.GGUF(convert(tmp_path / "in.gguf", tmp_path / "out.gguf", "q8_0")).metadata.items() > keys.items()


FOLDABLE = re.compile(r"(attn_(q|v|qkv|output)|ffn_(gate|up|down)(_shexp)?|ffn_(up|down)_exps|ssm_out|^output)\.weight")
BLOCK = 32
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for i in range(BLOCK)] for j in range(BLOCK)]) / BLOCK**0.5


def folded(file, signed=True):
    """The tensors and keys of a file whose token table and matrices, but for some that share an input, are folded."""
    names = [name for name in file.tensors if FOLDABLE.search(name)]
    arrays = {name: file.tensors[name].numpy() for name in (*names, "token_embd.weight")}
    widths = sorted({each.shape[-1] for each in arrays.values()})
    signs = {width: np.random.RandomState(width).choice([-1 if signed else 1, 1], width) for width in widths}
    key_heads, heads = (file.metadata.get(f"qwen35moe.ssm.{key}") for key in ("group_count", "time_step_rank"))
    for name, array in arrays.items():
        if "ssm_out" in name:  # back to the checkpoint's order, in which a key head's value heads are side by side
            array = array.reshape(len(array), heads // key_heads, key_heads, -1).swapaxes(1, 2).reshape(array.shape)
        arrays[name] = ((array * signs[array.shape[-1]]).reshape(-1, BLOCK) @ HADAMARD).reshape(array.shape)
    tied = "output.weight" not in file.tensors
    keys = {
        "version": 1 + tied,
        "tied_output": tied,
        "block_size": BLOCK,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if signed else "identity",
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": bool(heads),
    }
    if signed:
        keys |= {"sign_widths": widths, "sign_values": np.concatenate(list(signs.values())).tolist()}
    tensors = {name: gg.tensor(array, "f32") for name, array in arrays.items()}
    return tensors, {f"prism.hadamard.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(("name", "signed"), [("llama3", False), ("qwen3", True), ("qwen35moe", True)])
def test_hadamard_folded_weights_give_the_plain_models_logits(files, name, signed):
    assert error(name, network(files(name), (), *folded(files(name), signed), repack=True)) < TOLERANCE


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("version", 3),
        ("version", None),
        ("transform", "random"),
        ("axis", "output"),
        ("sign_mode", "seeded"),
        ("block_size", 128),
        ("block_size", 24),
        ("sign_values", [1]),
        ("tied_output", True),
        ("weight_names", ["blk.0.attn_norm.weight"]),
        ("inverse_weight_names", ["output.weight"]),
        ("new", 1),
    ],
)
def test_other_foldings_are_named(files, key, value):
    tensors, keys = folded(files("llama3"))
    with pytest.raises(gg.Error, match=rf"prism\.hadamard\.{key * (value is not None)}"):
        network(files("llama3"), (), tensors, keys | {f"prism.hadamard.{key}": value})

"""What config.json says, and checkpoints that were saved from another class than the one that generates."""

import numpy as np
import pytest
from support import saved_models, tiny, variants
from support.saved_models import CONFIGS, configured, resave
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit import convert
from ggjit.weights.convert import open_model

pytestmark = pytest.mark.xdist_group("models")
QUICK = ("mistral both ways", "gemma3 bidirectional", "bert decoder")  # each of the others compiles kernels of its own


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive) for name in CONFIGS]
)
def test_settings_that_transformers_follows(tmp_path, name):
    path = convert(configured(tmp_path / "model", *CONFIGS[name]), tmp_path / "model.gguf")
    with gg.load(path, device="cpu", threads=1) as model:
        assert variants.error(model.hidden_states(IDS, -1)[variants.STATES], saved_models.reference(name)) < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("llama3", {"attn_logit_softcapping": 30.0}),
        ("llama3", {"embedding_multiplier": 12.0}),
        ("llama3", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}),
        ("llama3", {"model_type": "granite"}),
        ("llama3", {"auto_map": {"AutoModel": "bidirectional.LlamaBidirectionalModel"}}),
        ("qwen3", {"use_bidirectional_attention": True}),
        ("qwen2", {"final_logit_softcapping": 30.0}),
        ("gemma3", {"partial_rotary_factor": 0.5}),
        ("gpt-oss", {"partial_rotary_factor": 0.5}),
        ("bert", {"model_type": "electra"}),
    ],
)
def test_settings_that_are_refused(tmp_path, variant, changes):
    with pytest.raises(gg.UnsupportedError, match=next(iter(changes))):
        open_model(configured(tmp_path, variant, changes))


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("llama3", {"is_causal": True, "pretraining_tp": 2, "rope_interleaved": False, "clip_qkv": None}),
        ("qwen3", {"unsloth_fixed": True, "id2label": {"0": "A"}, "is_decoder": False, "is_encoder_decoder": False}),
        ("zaya1", {"partial_rotary_factor": 0.5}),
        ("phi3-window", {"auto_map": {"AutoModelForCausalLM": "microsoft/Phi-3--modeling_phi3.Phi3ForCausalLM"}}),
        ("deepseek-v3", {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "own.DeepseekV3Config"}}),
    ],
)
def test_what_published_configs_also_hold(tmp_path, variant, changes):
    plain = open_model(variants.build(tmp_path, variant)).metadata
    assert open_model(configured(tmp_path, variant, changes)).metadata == plain


@pytest.mark.parametrize(
    ("variant", "kind", "old", "new"),
    [
        ("llama3", "LlamaModel", "model.", ""),
        ("llama3", "LlamaForCausalLM", "", "_orig_mod."),
        ("mixtral", "MixtralModel", "model.", "0.auto_model."),
        ("qwen3", "Qwen3Model", "model.", ""),
        ("gemma3", "Gemma3TextModel", "model.", ""),
        ("gemma3-nested", "Gemma3Model", "language_model.model.", "language_model."),
        ("deepseek-v3", "DeepseekV3Model", "model.", ""),
        ("gpt2", "GPT2Model", "transformer.", ""),
        ("bert", "BertModel", "", "encoder_model."),
    ],
)
def test_any_prefix(tmp_path, variant, kind, old, new):
    def rename(name):
        return new + name.removeprefix(old) if name.startswith(old) else name

    plain = open_model(variants.build(tmp_path / "plain" / "model", variant))
    other = open_model(resave(tmp_path / "model", variant, rename, architectures=[kind]))
    assert (other.metadata, set(other.tensors)) == (plain.metadata, set(plain.tensors))
    for name, tensor in plain.tensors.items():
        np.testing.assert_array_equal(other.tensors[name].numpy(), tensor.numpy())


@pytest.mark.parametrize("kind", ["LlamaModel", "LlamaForCausalLM"])
def test_without_an_output_matrix_a_model_embeds_and_does_not_generate(tmp_path, kind):
    with gg.load(variants.build(tmp_path / "whole", "llama3"), device="cpu", threads=1) as model:
        expected = model.hidden_states(IDS, -1)
    folder = resave(tmp_path / "base", "llama3", lambda name: name.partition("model.")[2], architectures=[kind])
    for source in (folder, convert(folder, tmp_path / "base.gguf")):
        with gg.load(source, device="cpu", threads=1) as model:
            np.testing.assert_array_equal(model.hidden_states(IDS, -1), expected)
            np.testing.assert_array_equal(model.embed([IDS], False, pooling="last"), expected[:, -1])
            for method in (model.logits, model.log_probs, model.generate):
                with pytest.raises(gg.UnsupportedError, match="lm_head"):
                    method(IDS)


@pytest.mark.parametrize(
    ("variant", "kind", "head"),
    [
        ("bert", "BertForSequenceClassification", "classifier.weight"),
        ("bert", "BertForQuestionAnswering", "qa_outputs.weight"),
        ("qwen3", "Qwen3ForTokenClassification", "score.weight"),
        ("gpt2", "GPT2DoubleHeadsModel", "multiple_choice_head.summary.weight"),
    ],
)
def test_a_head_is_refused_by_its_class_and_by_its_tensor(tmp_path, variant, kind, head):
    with pytest.raises(gg.UnsupportedError, match=kind):
        open_model(configured(tmp_path, variant, {"architectures": [kind]}))
    arrays = variants.arrays(variant) | {head: np.ones((1, 64))}
    tiny.write_safetensors(variants.build(tmp_path, variant) / "model.safetensors", arrays)
    with pytest.raises(gg.UnsupportedError, match=f"{head}.*head"):
        open_model(tmp_path)

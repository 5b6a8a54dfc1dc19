import numpy as np
import pytest
from support import tiny, variants

from ggjit.backends import get_device
from ggjit.calibration.layers import Stream, layers, observe, windows
from ggjit.errors import ArgumentError
from ggjit.runtime.executor import BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.convert import open_model
from ggjit.weights.quant_mixes import choose_types

DECODERS = [name for name, each in variants.everything().items() if not each.encoder]
UNOBSERVED = {"attn_compressor_ape", "indexer_compressor_ape", "attn_output_a"}  # as docs/quantizing.md says


def test_the_first_and_last_inputs_are_those_that_give_the_reference_logits(tmp_path):
    file = open_model(tiny.build(tmp_path))
    seen = {names: x for names, x, _ in observe(file, [tiny.IDS[:9], tiny.IDS])}
    rows = file.tensors["token_embd.weight"].numpy()[tiny.IDS]
    eps, weight = file.metadata["llama.attention.layer_norm_rms_epsilon"], file.tensors["blk.0.attn_norm.weight"]
    first = next(x for names, x in seen.items() if set(names) == {f"blk.0.attn_{each}.weight" for each in "qkv"})
    np.testing.assert_allclose(first, rows / np.sqrt((rows**2).mean(1)[:, None] + eps) * weight.numpy(), atol=1e-5)
    logits = seen["output.weight",] @ file.tensors["output.weight"].numpy().T
    assert tiny.logits_error(logits, "untied") < 1e-3


@pytest.mark.exhaustive
def test_an_encoders_head_has_no_matmul(tmp_path):
    file = open_model(variants.build(tmp_path, "bert"))
    assert {name.partition(".")[0] for names, *_ in observe(file, [tiny.IDS[:9]]) for name in names} == {"blk"}


def test_windows_hold_the_whole_text(tmp_path):
    file = open_model(tiny.build(tmp_path))
    assert [len(each) for each in windows(file, "x" * 600)] == [tiny.CONTEXT, tiny.CONTEXT, 88]
    with pytest.raises(ArgumentError, match="empty"):
        windows(file, " \n")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", DECODERS)
def test_every_architecture_runs_a_layer_at_a_time(tmp_path, name):
    file, ids = open_model(variants.build(tmp_path, name)), list(variants.IDS[:40])
    whole = LocalExecutor(
        load_network(file, get_device(), False, len(ids))
    )  # LongRoPE's short factors, as for a window
    stream, seen = Stream([ids]), set()
    for layer in layers(file, ""):
        if layer.is_head:
            logits = layer.trace(stream.shapes, lambda _, results: results)(ids, stream.values[0])["stream"]
        for matmul, x, experts in layer.observe(stream):
            shape = file.tensors[matmul.names[0]].shape
            assert x.shape[1] == shape[-1]
            assert experts is None if len(shape) == 2 else 0 <= experts.min() <= experts.max() < shape[0]
            seen.update(matmul.names)
    assert variants.error(logits, whole([BatchEntry(SequenceState(), ids, len(ids))])) < 2 * variants.TOLERANCE
    matrices = choose_types("q8_0", file.metadata, {name: x.shape for name, x in file.tensors.items()})
    unseen = {name.split(".")[2] for name in matrices.keys() - seen if name.startswith("blk.0.")}
    assert unseen == (UNOBSERVED if name.startswith("deepseek-v4") else set())

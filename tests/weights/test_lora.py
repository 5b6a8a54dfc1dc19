"""LoRA adapters, against the same model with their products added to its weights in NumPy."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from support import adapters, devices, variants
from support.adapters import TABLE
from support.variants import IDS, TOLERANCE, error

import ggjit as gg
from ggjit.backends import get_device
from ggjit.runtime.executor import BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.adapters import read_adapters
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model

pytestmark = pytest.mark.xdist_group("models")

USUAL = ("llama3", "deepseek-v3")
# The slow ones have code of their own for adapters.
MARKS = dict.fromkeys(USUAL, ()) | dict.fromkeys(("bert", "qwen35moe"), (pytest.mark.exhaustive, pytest.mark.slow))
EVERY = [pytest.param(name, marks=MARKS.get(name, pytest.mark.exhaustive)) for name in variants.everything()]
Q, V, UP = (f"blk.0.{name}.weight" for name in ("attn_q", "attn_v", "ffn_up"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: variants.build(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def llama(folders):
    return open_model(folders("llama3"))


@pytest.fixture
def adapter(tmp_path_factory):
    """Writes one for some of a model's matrices, or for all."""

    def write(file, names=None, rank=4, seed=0, **options):
        shapes = adapters.matrices(file)
        return save(
            file, adapters.random_tensors({name: shapes[name] for name in names or shapes}, rank, seed), **options
        )

    def save(file, tensors, **options):
        path = tmp_path_factory.mktemp("adapter") / "adapter.gguf"
        return adapters.write(path, file.metadata["general.architecture"], tensors, **options)

    write.save = save
    return write


def network_of(file, lora=None, device="cpu", repack=True):
    return load_network(replace(file, adapters=read_adapters(lora)), get_device(device), repack)


def executor_of(file, lora=None, device="cpu", repack=True):
    return LocalExecutor(network_of(file, lora, device, repack))


def run(executor, size=1000):
    sequence, chunks = SequenceState(), [IDS[start : start + size] for start in range(0, len(IDS), size)]
    return np.concatenate([executor([BatchEntry(sequence, chunk, len(chunk))]) for chunk in chunks])


def check(file, lora, merged, **options):
    """By the median token: where two experts all but tie for another, the cache's rounding decides."""
    results, expected = run(executor_of(file, lora, **options)), run(executor_of(merged))
    errors = np.array([error(*rows) for rows in zip(results, expected, strict=True)])
    assert (np.median(errors) if any("_exps" in name for name in file.tensors) else errors.max()) < TOLERANCE
    assert error(run(executor_of(file)), expected) > 10 * TOLERANCE


@pytest.mark.parametrize("name", EVERY)
def test_every_matrix(folders, adapter, name):
    file = open_model(folders(name))
    path = adapter(file)
    check(file, (path, 0.7), adapters.merged(file, path, 0.7))
    if not (executor := executor_of(file, path)).encoder:
        np.testing.assert_array_equal(run(executor, 1), run(executor))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*USUAL, "qwen35moe"])
def test_on_every_gpu(gpu, folders, adapter, name):
    file = open_model(folders(name))
    path = adapter(file, dtype="f16")
    check(file, path, adapters.merged(file, path), device=devices.need(gpu))


def test_several_adapters_of_some_stacked_matrices(llama, adapter):
    one, other = (
        adapter(llama, [Q, V]),
        adapter(llama, [V, UP], seed=1, dtype="bf16", metadata={"adapter.lora.alpha": 0.0}),
    )
    merged = adapters.merged(adapters.merged(llama, one), other, -2)
    check(llama, [one, (other, -2)], merged)
    np.testing.assert_array_equal(
        run(executor_of(llama, {str(one): 1, other: -2.0})), run(executor_of(llama, (one, [other, np.float32(-2)])))
    )


@pytest.mark.parametrize("dtype", ["f16", "q8_0"])
def test_an_adapters_own_type(llama, adapter, dtype):
    path = adapter(llama, [UP], rank=32, dtype=dtype)
    check(llama, path, adapters.merged(llama, path), repack=dtype == "f16")


def test_a_quantized_model_is_not_quantized_again(folders, adapter):
    """The last product's change is added exactly, though it is far too small to move a 4-bit weight."""
    file = open_model(folders("llama3"), "q4_0")
    path, states = adapter(file, ["output.weight"]), network_of(file).of_states(every_layer=False)
    halves = {name: tensor.numpy() for name, tensor in gg.GGUF(path).tensors.items()}
    expected = run(LocalExecutor(states)) @ adapters.change(halves, "output.weight", 0.01).T
    assert error(run(executor_of(file, (path, 0.01))) - run(executor_of(file)), expected) < 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3", "mixtral", "deepseek-v3", "qwen35"])
@pytest.mark.parametrize("repack", [True, False])
@pytest.mark.filterwarnings("ignore:tensors whose rows")
def test_every_matrix_of_a_quantized_model(folders, adapter, name, repack):
    """The merged model is in f32, so the yardstick is what rounding activations to int8 costs with no adapter."""
    file = open_model(folders(name), "q4_0")
    path = adapter(file, dtype="f16")

    def distance(ours, merged):  # the scales
        results = run(executor_of(file, (path, ours), repack=repack))
        return np.median(list(map(error, results, run(executor_of(adapters.merged(file, path, merged))))))

    assert distance(1, 1) < TOLERANCE + 2 * distance(0, 0) < distance(0, 1) / 5


def test_a_tied_table(llama, adapter):
    tied = ModelFile(llama.metadata, {name: x for name, x in llama.tensors.items() if name != "output.weight"})
    path = adapter(tied, [TABLE])
    check(tied, path, adapters.merged(tied, path))
    untied = ModelFile(llama.metadata, {**tied.tensors, "output.weight": tied.tensors[TABLE]})
    path = adapter(untied, [TABLE, "output.weight"])
    check(tied, path, adapters.merged(untied, path))


def fused(file, whole, parts, axis):
    tensors = dict(file.tensors)
    tensors[whole] = gg.tensor(np.concatenate([tensors.pop(name).numpy() for name in parts], axis))
    return ModelFile(file.metadata, tensors)


@pytest.mark.parametrize(
    ("name", "whole", "parts"),
    [
        ("llama3", "blk.0.attn_qkv.weight", [Q, "blk.0.attn_k.weight", V]),
        ("deepseek-v3", "blk.1.ffn_gate_up_exps.weight", ["blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"]),
    ],
)
def test_matrices_that_only_one_file_has_fused(folders, adapter, name, whole, parts):
    apart = open_model(folders(name))
    together = fused(apart, whole, parts, -2)
    for model, made_for, names in ((together, apart, parts[-1:]), (apart, together, [whole])):
        path = adapter(made_for, names)
        check(model, (path, 3), adapters.merged(made_for, path, 3))


def test_latent_attentions_matrix_as_one(folders, adapter):
    split = open_model(folders("deepseek-v3"))
    tensors, name = dict(split.tensors), "blk.0.attn_kv_b.weight"
    keys, values = (tensors.pop(f"blk.0.attn_{each}_b.weight").numpy() for each in "kv")
    tensors[name] = gg.tensor(np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, keys.shape[1]))
    change = adapters.change(halves := adapters.random_tensors({name: tensors[name].shape}), name)
    of_keys, of_values = np.split(change.reshape(len(keys), -1, keys.shape[1]), [keys.shape[2]], 1)
    changed = {"blk.0.attn_k_b.weight": keys + of_keys.swapaxes(1, 2), "blk.0.attn_v_b.weight": values + of_values}
    merged = {**split.tensors, **{key: gg.tensor(array, "f32") for key, array in changed.items()}}
    check(split, adapter.save(split, halves), ModelFile(split.metadata, merged))


def test_a_half_that_a_stack_of_matrices_shares(folders, adapter):
    file, name = open_model(folders("deepseek-v3")), "blk.0.attn_v_b.weight"
    tensors = adapters.random_tensors({name: file.tensors[name].shape})
    path = adapter.save(file, {**tensors, f"{name}.lora_a": tensors[f"{name}.lora_a"][:1]})
    check(file, path, adapters.merged(file, path))


def test_a_norm_in_an_adapter_replaces_the_models(llama, adapter):
    own = llama.tensors[name := "blk.1.ffn_norm.weight"].numpy()
    halfway = ModelFile(llama.metadata, {**llama.tensors, name: gg.tensor((own + own[::-1]) / 2)})
    check(llama, (adapter.save(llama, {name: own[::-1]}), 0.5), halfway)


def pair(name, a=(4, 64), b=(128, 4), fill=0.1):
    return {f"{name}.lora_a": np.full(a, fill, np.float32), f"{name}.lora_b": np.full(b, 0.1, np.float32)}


@pytest.mark.parametrize(
    ("tensors", "metadata", "kind", "words"),
    [
        (pair(Q), {"general.architecture": "qwen2"}, gg.FormatError, "'qwen2'.*'llama'"),
        (pair(Q), {"general.type": "model"}, gg.FormatError, "not a LoRA adapter"),
        (pair(Q), {"adapter.type": "control_vector"}, gg.UnsupportedError, "control_vector"),
        (pair(Q), {"adapter.alora.invocation_tokens": [1, 2]}, gg.UnsupportedError, "activated"),
        (pair(Q), {"adapter.lora.alpha": "16"}, gg.FormatError, "alpha"),
        ({}, {}, gg.FormatError, "no tensors"),
        ({f"{Q}.lora_b": np.ones((128, 4), np.float32)}, {}, gg.FormatError, f"half a pair.*{Q}.lora_a"),
        (pair(Q, a=(4, 32)), {}, gg.ShapeError, rf"{Q}.*\(4, 32\).*\(128, 64\)"),
        (pair(Q, b=(64, 4)), {}, gg.ShapeError, Q),
        (pair(Q, b=(128, 8)), {}, gg.ShapeError, "rank"),
        (pair(Q, a=(64,)), {}, gg.ShapeError, "rank"),
        (pair(Q, (2, 4, 64), (2, 128, 4)), {}, gg.ShapeError, Q),
        (pair(TABLE, (7, 4), (64, 4)), {}, gg.ShapeError, TABLE),
        (pair(Q, fill=np.nan), {}, gg.RangeError, "NaN"),
        ({**pair(Q), f"{Q}.lora_a": np.ones((4, 64), np.int32)}, {}, gg.DTypeError, "i32"),
        (pair("blk.2.attn_q.weight"), {}, gg.FormatError, "blk.2.attn_q.weight.*lacks"),
        (pair("blk.0.attn_norm.weight"), {}, gg.UnsupportedError, "attn_norm.*cannot adapt"),
        ({"blk.0.attn_q_norm.weight": np.ones(32, np.float32)}, {}, gg.FormatError, "attn_q_norm.*lacks"),
        ({"blk.0.attn_norm.weight": np.ones(32, np.float32)}, {}, gg.ShapeError, "attn_norm"),
        ({**pair(Q), "blk.0.attn_q.bias": np.ones(128, np.float32)}, {}, gg.UnsupportedError, "attn_q.bias"),
    ],
)
def test_what_cannot_be_applied_is_named(llama, adapter, tensors, metadata, kind, words):
    with pytest.raises(kind, match=words):
        network_of(llama, (adapter.save(llama, tensors, metadata=metadata), 0))


def test_bad_arguments(llama, adapter, tmp_path):
    path = adapter(llama, [Q])
    for lora in (1, b"path", [None], (path, float("nan")), (path, True), {path: "1"}, [(path, 1, 2)], ""):
        with pytest.raises(gg.ArgumentError):
            read_adapters(lora)
    with pytest.raises(gg.NotFoundError):
        read_adapters(tmp_path / "absent.gguf")
    with pytest.raises(gg.NotFoundError, match="not a PEFT adapter"):
        read_adapters(tmp_path)
    with pytest.raises(gg.UnsupportedError, match=r"an adapter, not a model.*--lora"):
        gg.load(path)

"""Each architecture's tiny model, against what transformers and llama.cpp's converter made of it."""

import functools
import re
from itertools import dropwhile

import numpy as np
import pytest
from support import devices, variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit import convert
from ggjit.backends import get_device
from ggjit.runtime.executor import BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model

# Encoders come last, so that a decoder has the same place in both lists and its fixtures are made once.
VARIANTS = dict(sorted(variants.everything().items(), key=lambda item: item[1].encoder))
NAMES = variants.params(VARIANTS)
decoders = pytest.mark.parametrize("name", NAMES[: sum(not each.encoder for each in VARIANTS.values())], indirect=True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: variants.build(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def file(folders, name):
    opened = open_model(folders(name))
    return ModelFile(opened.metadata, dict(opened.tensors))


def executor_of(file):
    return LocalExecutor(load_network(file, get_device("cpu"), repack=True))


@pytest.fixture(scope="module")
def executor(file):
    return executor_of(file)


def in_chunks(executor, ids, size):
    sequence, chunks = SequenceState(), [ids[start : start + size] for start in range(0, len(ids), size)]
    return np.concatenate([executor([BatchEntry(sequence, chunk, len(chunk))]) for chunk in chunks])


def error(logits, name):
    return variants.error(variants.sample(logits), variants.reference(name)["logits"])


@pytest.mark.slow
def test_from_the_checkpoint(executor, name):
    assert error(in_chunks(executor, IDS, len(IDS)), name) < TOLERANCE


@pytest.mark.slow
def test_from_the_file_that_llama_cpps_converter_writes(file, name):
    """Its tensors are shown to be ours, and then run under its settings."""
    if not VARIANTS[name].converted:
        pytest.skip("llama.cpp's converter does not take this checkpoint")
    theirs = variants.reference(name)
    assert set(file.tensors) == set(theirs["prints"])
    for key, (shape, norm, total) in theirs["prints"].items():
        assert variants.fingerprint(file.tensors[key].numpy()) == [
            shape,
            *(pytest.approx(each, abs=1e-5 * norm) for each in (norm, total)),
        ], key
    metadata = {"general.architecture": file.metadata["general.architecture"], **theirs["metadata"]}
    for key in (f"{metadata['general.architecture']}.{each}" for each in VARIANTS[name].unwritten):
        assert key not in metadata
        metadata[key] = file.metadata[key]
    assert error(in_chunks(executor_of(ModelFile(metadata, file.tensors)), IDS, len(IDS)), name) < TOLERANCE


@pytest.mark.filterwarnings("ignore:no mmproj file is written")  # these checkpoints have no image processor
def test_from_the_file_that_we_write(folders, name, executor, tmp_path):
    with gg.load(convert(folders(name), tmp_path / "model.gguf"), device="cpu", cache_type="f16") as model:
        results = in_chunks(model._engine.get_executor(), IDS, len(IDS)) if executor.encoder else model.logits(IDS)
        assert variants.error(results, in_chunks(executor, IDS, len(IDS))) < TOLERANCE / 3


@decoders
@pytest.mark.parametrize("size", [1, 7, 33])
def test_chunks_give_the_bits_of_one_pass(executor, size):
    np.testing.assert_array_equal(in_chunks(executor, IDS, size), in_chunks(executor, IDS, len(IDS)))


@decoders
def test_a_ragged_batch_with_passes_that_want_no_rows(executor):
    texts, sequences = [IDS, IDS[::-1], IDS[5:]], [SequenceState() for _ in range(3)]
    alone = [in_chunks(executor, text, len(text)) for text in texts]
    # For each pass, its parts as (sequence, new tokens, wanted rows).
    for plan in ([(0, 35, 0), (1, 1, 0)], [(2, 2, 2), (0, 1, 1), (1, 40, 3)], [(1, 1, 1), (2, 50, 0), (0, 9, 9)]):
        parts, expected = [], []
        for number, count, wanted in plan:
            end = len(sequences[number].tokens) + count
            parts.append(BatchEntry(sequences[number], texts[number][end - count : end], wanted))
            expected.append(alone[number][end - wanted : end])
        np.testing.assert_array_equal(executor(parts), np.concatenate(expected))


@decoders
def test_rolling_back_to_a_snapshot(executor):
    sequence, detour = SequenceState(), IDS[::-1] * 2
    executor([BatchEntry(sequence, IDS[:45], 0)])
    sequence.snapshot()
    for _ in range(2):
        for start in range(0, len(detour), 40):
            executor([BatchEntry(sequence, detour[start : start + 40], 0)])
        sequence.truncate(45)
        assert sequence.tokens == IDS[:45]
    np.testing.assert_array_equal(
        executor([BatchEntry(sequence, IDS[45:], 35)]), in_chunks(executor, IDS, len(IDS))[45:]
    )


def test_a_missing_or_misshapen_tensor_is_named(file, name):
    kinds = {re.sub(r"\d+", "", key): key for key in file.tensors}
    optional = ("rope_freqs.weight", *VARIANTS[name].optional)
    for key in kinds.values():
        longer = gg.concat([file.tensors[key]] * 2, -1)
        with pytest.raises(gg.Error, match=re.escape(key)):
            load_network(ModelFile(file.metadata, {**file.tensors, key: longer}), get_device("cpu"), repack=False)
        if key != "output.weight" and not key.endswith(optional):
            others = {other: tensor for other, tensor in file.tensors.items() if other != key}
            with pytest.raises(gg.Error, match=re.escape(key)):
                load_network(ModelFile(file.metadata, others), get_device("cpu"), repack=False)


def test_without_the_leading_axes_of_one_that_llama_cpps_quantizer_drops(file, executor):
    rows = {key: each for key, each in file.tensors.items() if each.ndim > 1 and each.shape[0] == 1}
    if not rows:
        pytest.skip("it has no such tensor")
    dropped = {key: each.reshape(tuple(dropwhile(lambda size: size == 1, each.shape))) for key, each in rows.items()}
    ours = executor_of(ModelFile(file.metadata, file.tensors | dropped))
    np.testing.assert_array_equal(in_chunks(ours, IDS, len(IDS)), in_chunks(executor, IDS, len(IDS)))


def test_a_missing_key_is_named_or_has_a_default(file):
    prefix, named = f"{file.metadata['general.architecture']}.", set()
    for key in [key for key in file.metadata if key.startswith(prefix)]:
        others = {other: value for other, value in file.metadata.items() if other != key}
        try:
            load_network(ModelFile(others, file.tensors), get_device("cpu"), repack=False)
        except gg.Error as raised:
            named |= {key.removeprefix(prefix)} if key.removeprefix(prefix) in str(raised) else set()
    assert named >= {"block_count", "context_length", "embedding_length"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(name, marks=[] if name in variants.QUICK else pytest.mark.exhaustive)
        for name, variant in VARIANTS.items()
        if variant.on_gpus
    ],
)
def test_on_webgpu(folders, variant):
    check_on(devices.need("webgpu"), folders, variant)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", VARIANTS)
def test_on_every_gpu(gpu, folders, variant):
    check_on(gpu, folders, variant)


def check_on(gpu, folders, variant):
    with gg.load(folders(variant), device=gpu, cache_type="f16") as model:
        executor, sequence = model._engine.get_executor(), SequenceState()
        chunks = [IDS] if executor.encoder else [IDS[:70], *([token] for token in IDS[70:72]), IDS[72:]]
        assert (
            error(np.concatenate([executor([BatchEntry(sequence, each, len(each))]) for each in chunks]), variant)
            < TOLERANCE
        )

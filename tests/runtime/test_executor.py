import numpy as np
import pytest
from support import numpy_llama, tiny

import ggjit as gg
from ggjit.backends import get_device
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.runtime.executor import MAX_TOKENS, BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import FIRST_PAGES, SequenceState
from ggjit.weights.convert import open_model

IDS = np.random.RandomState(2).randint(0, tiny.VOCAB, 1200).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("untied"))


def make_forward(folder, quant=None, threads=2):
    device = get_device("cpu")
    return LocalExecutor(load_network(open_model(folder, quant), device, repack=True), threads)


@pytest.fixture(params=[None, "q4_0"])
def executor(request, folder):
    return make_forward(folder, request.param)


def in_chunks(executor, ids, size):
    sequence = SequenceState()
    chunks = [ids[start : start + size] for start in range(0, len(ids), size)]
    return np.concatenate([executor([BatchEntry(sequence, chunk, len(chunk))]) for chunk in chunks])


@pytest.mark.parametrize("size", [1, 7, 32, 33, 200])
def test_chunks_give_the_bits_of_one_pass(executor, size):
    np.testing.assert_array_equal(in_chunks(executor, IDS[:MAX_TOKENS], size), in_chunks(executor, IDS[:512], 512))


def test_threads_do_not_change_a_bit(folder):
    one, three = (in_chunks(make_forward(folder, threads=threads), IDS[:300], 300) for threads in (1, 3))
    np.testing.assert_array_equal(one, three)


def test_a_ragged_batch_gives_each_sequence_what_it_gets_alone(executor):
    texts = [IDS[:150], IDS[200:241], IDS[300:303], IDS[400:500]]
    alone = [in_chunks(executor, text, MAX_TOKENS) for text in texts]
    sequences = [SequenceState() for _ in texts]
    # For each pass, its parts as (sequence, new tokens, wanted rows). Their pages interleave.
    for plan in (
        [(0, 40, 1), (1, 33, 33), (2, 1, 0)],
        [(3, 70, 2), (1, 1, 1), (0, 100, 0), (2, 1, 1)],
        [(2, 1, 1), (0, 10, 10), (1, 7, 3), (3, 30, 1)],
    ):
        parts, expected = [], []
        for number, count, wanted in plan:
            end = len(sequences[number].tokens) + count
            parts.append(BatchEntry(sequences[number], texts[number][end - count : end], wanted))
            expected.append(alone[number][end - wanted : end])
        np.testing.assert_array_equal(executor(parts), np.concatenate(expected))
    assert [sequence.tokens for sequence in sequences] == texts


def test_a_pass_that_wants_no_rows_still_fills_the_cache(executor):
    sequence = SequenceState()
    assert executor([BatchEntry(sequence, IDS[:50], 0)]).shape == (0, tiny.VOCAB)
    np.testing.assert_array_equal(
        executor([BatchEntry(sequence, IDS[50:51], 1)]), in_chunks(executor, IDS[:51], 51)[50:]
    )


def test_the_cache_keeps_its_content_as_it_grows(folder):
    executor, file = make_forward(folder), open_model(folder)
    assert executor.cache.sizes["pages"] * PAGE == FIRST_PAGES * PAGE < len(IDS)
    logits = in_chunks(executor, IDS, 100)
    expected = numpy_llama.logits(file.metadata, {name: x.numpy() for name, x in file.tensors.items()}, IDS)
    assert (np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < 2e-3


def test_what_a_page_held_before_never_shows(executor):
    expected = in_chunks(executor, IDS[:45], 45)
    for buffer in executor.runner.memory.buffers:
        executor.device.write(buffer, np.full(buffer.nbytes, 0xFF, np.uint8))  # NaN in every element
    np.testing.assert_array_equal(in_chunks(executor, IDS[:45], 5), expected)


def test_a_failed_pass_leaves_the_history_true(executor):
    sequence = SequenceState()
    executor([BatchEntry(sequence, IDS[:10], 0)])
    with pytest.raises(gg.RangeError, match=f"{tiny.VOCAB} is out of range"):
        executor([BatchEntry(sequence, [5, tiny.VOCAB], 1)])
    assert sequence.tokens == IDS[:10]
    np.testing.assert_array_equal(
        executor([BatchEntry(sequence, IDS[10:12], 2)]), in_chunks(executor, IDS[:12], 12)[10:]
    )


def test_batches_that_make_no_sense_are_refused_before_they_take_pages(folder):
    executor, sequence = make_forward(folder), SequenceState()
    for parts in (
        [],
        [BatchEntry(sequence, IDS[: MAX_TOKENS + 1], 1)],
        [BatchEntry(sequence, [1], 2)],
        [BatchEntry(sequence, [1], -1)],
        [BatchEntry(sequence, [1], 1), BatchEntry(SequenceState(), [], 0)],
        [BatchEntry(sequence, [1], 1), BatchEntry(sequence, [2], 1)],
    ):
        with pytest.raises(gg.ArgumentError, match="pass"):
            executor(parts)
    assert (sequence.tokens, sequence.pages) == ([], [])

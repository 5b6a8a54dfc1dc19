import numpy as np
import pytest
from support import tiny

import ggjit as gg
from ggjit.backends import get_device
from ggjit.runtime.executor import Rows
from ggjit.sampling.candidates import Candidates
from ggjit.sampling.sampler import Sampler, Sampling

SIZE = 1100  # several tiles of the sort, and a part of one


def on(device, logits):
    device = get_device(device)
    return Rows(device, device.upload(logits.reshape(-1).view(np.uint8)), *logits.shape)


def test_only_the_top_logits_leave_a_gpu(gpu, monkeypatch):
    logits = np.random.RandomState(0).normal(0, 3, (3, SIZE)).round(1).astype(np.float32)  # with ties
    logits[1, 30:], logits[2, 777] = -np.inf, np.nan
    candidates, sizes, read = Candidates(), [], get_device(gpu).read
    candidates.prepare(get_device(gpu), 3, SIZE)  # a first compilation reads the results of the device's self-tests
    monkeypatch.setattr(get_device(gpu), "read", lambda *given: sizes.append(given[1]) or read(*given))

    def draw(source, row, **options):
        here, there = (Sampler(Sampling(seed=row, **options), [5], SIZE) for _ in range(2))
        assert there(source(row, there)) == here(logits[row])

    for count in (3, 1):
        source = candidates.of(on(gpu, logits[:count]))
        for row in range(min(count, 2)):
            shortlist = source(row, Sampler(Sampling(), [], SIZE))
            assert shortlist.ids == np.argsort(-logits[row], kind="stable")[:64].tolist()
            assert shortlist.logits == logits[row, shortlist.ids].tolist()
            draw(source, row)
            draw(source, row, temperature=0, repeat_penalty=1.2)
    assert max(sizes) < 4 * SIZE
    draw(source, 0, logprobs=2)
    draw(source, 0, top_k=0, top_p=1, min_p=0)
    assert sizes[-2:] == [4 * SIZE] * 2
    with pytest.raises(gg.FormatError, match="not finite"):
        draw(candidates.of(on(gpu, logits)), 2)


def test_a_cpu_reads_rows_in_place():
    rows = on("cpu", np.arange(8, dtype=np.float32).reshape(2, 4))
    row = Candidates().of(rows)(1, Sampler(Sampling(logprobs=0), [], 4))
    assert row.tolist() == [4, 5, 6, 7]
    assert np.shares_memory(row, rows.buffer.array)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_gpu_draws_the_same_tokens_from_shortlists_as_from_whole_rows(gpu, folder):
    prompts = [tiny.IDS[at : at + 2] for at in range(18)]  # more than the first program is planned for
    with gg.load(folder, device=gpu, parallel=32, cache_type="f16", cache_ram=0) as model:
        for some, options in ((prompts[:1], {"regex": "[a-m ]{9}"}), (prompts, {"frequency_penalty": 0.5})):
            short, whole = (model.generate_many(some, 3, seed=1, logprobs=each, **options) for each in (None, 0))
            assert [each.tokens for each in short] == [each.tokens for each in whole]

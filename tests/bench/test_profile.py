"""The bytes of a profile, against counts made by hand from each model's sizes."""

from functools import partial

import numpy as np
import pytest
from support import devices, tiny, variants

import ggjit as gg
from ggjit.backends import get_device
from ggjit.bench import bandwidth, kernel_bytes
from ggjit.bench.bandwidth import read_bandwidth
from ggjit.bench.profile import measure_profile


@pytest.fixture(autouse=True)
def known_limit(monkeypatch):
    monkeypatch.setattr("ggjit.bench.profile.read_bandwidth", lambda *_: 1e9)
    monkeypatch.setattr("ggjit.bench.profile.peak_products", lambda *_: 5e9)


def rows(profile, name, shape=None):
    found = [each for each in profile.kernels if name in each.name and shape in (None, each.shape)]
    assert found
    return found


def per_launch(profile, name, shape=None):
    found = rows(profile, name, shape)
    return sum(each.bytes for each in found) / sum(each.launches for each in found)


def test_shares_and_rates_follow_from_times_and_bytes(device, tmp_path):
    with gg.load(tiny.build(tmp_path, "bf16"), device=device) as model:
        before = model.logits(tiny.IDS[:4])
        profile = measure_profile(model, 3, 1, 1)
        assert np.array_equal(model.logits(tiny.IDS[:4]), before)
        assert profile.generation.total.launches == model.last_pass().launches
    assert profile.waits_for_each_launch == (device != "cpu")
    for part in (profile.prompt, profile.generation):
        seconds = [each.seconds for each in part.kernels]
        assert seconds == sorted(seconds, reverse=True)
        assert sum(seconds) == pytest.approx(part.total.seconds)
        assert sum(each.share_of_pass for each in part.kernels) == pytest.approx(1)
        assert part.total.share_of_limit == pytest.approx(part.total.bytes / part.total.seconds / 1e9)
    (projections,) = rows(profile.generation, "mul_mat", "128 x 64")  # queries, keys and values, in three layers
    assert (projections.type, projections.launches) == ("bf16", 3)
    assert 128 * 64 * 2 + 4 * 128 < projections.bytes / 3 <= 128 * 64 * 2 + 4 * 128 + 4 * 64


def test_only_quantized_matmuls_count_int8_products(tmp_path):
    with gg.load(variants.build(tmp_path, "qwen3moe-unnormalized"), "q8_0", "cpu") as model:
        prompt = measure_profile(model, 10, 0, 1).prompt
    (down,) = rows(prompt, "mul_mat", "6 x 64 x 160")
    assert down.products == (10 + 1) * 2 * 64 * 160  # two experts a token, and the last layer has one token
    assert down.share_of_peak == pytest.approx(down.products / down.seconds / 5e9)
    assert all(bool(each.products) == ("mul_mat" in each.name and each.type == "q8_0") for each in prompt.kernels)


def test_only_the_rows_and_the_pages_that_are_read_count(model):
    shallow, deep = (measure_profile(model, 600, 1, 1, depth) for depth in (0, 100))
    row, page = 4 * 64, 32 * 2 * 2 * 16 * 4  # 32 tokens, 2 heads, keys and values, 16 f32s
    assert per_launch(deep.generation, "get_rows", f"{tiny.VOCAB} x 64") == 4 + row + row
    assert per_launch(deep.generation, "attention") - per_launch(shallow.generation, "attention") == 3 * page
    assert per_launch(deep.generation, "cache_write") == per_launch(shallow.generation, "cache_write") < page / 4
    # The prompt takes two passes, and only the second has logits. The first has more tokens than there are rows.
    (lookup,), (last,) = (rows(shallow.prompt, "get_rows", shape) for shape in (f"{tiny.VOCAB} x 64", "rows x 64"))
    assert (lookup.launches, lookup.bytes, last.launches) == (2, 600 * (4 + row) + (tiny.VOCAB + 88) * row, 1)


@pytest.mark.parametrize(("name", "splits"), [("cpu", [8, 8, 8]), ("webgpu", [8, 1, 4])])
def test_a_gpu_splits_a_prompts_attention_less(name, splits):
    caps = get_device(devices.need(name)).caps
    assert [
        kernel_bytes._splits(caps, pages, 8, tokens) for pages, tokens in ((64, 1), (64, 512), (999, 512))
    ] == splits


def test_only_the_chosen_experts_and_the_pages_in_a_window_count(tmp_path):
    with gg.load(variants.build(tmp_path, "qwen3moe-unnormalized"), "f16", "cpu") as model:  # 2 of 6; a window of 24
        shallow, deep = (measure_profile(model, 0, 1, 1, depth).generation for depth in (24, 24 + 5 * 32))
        prompt = measure_profile(model, 100, 0, 1).prompt
    expert = 64 * 160 * 2
    assert 2 * expert < per_launch(shallow, "mul_mat", "6 x 64 x 160") < 2.2 * expert
    assert per_launch(deep, "attention") == per_launch(shallow, "attention")
    # The last layer works on the last token alone, and the first one's 100 tokens come to every expert.
    inputs_and_outputs = 101 * 2 * 4 * (160 + 64)
    assert 2 * per_launch(prompt, "mul_mat", "6 x 64 x 160") - inputs_and_outputs == pytest.approx(8 * expert, rel=0.03)


@pytest.mark.parametrize("streams", [1, 8])
def test_the_bandwidth_kernel_reads_every_word_once(device, streams):
    opened, nbytes = get_device(device), bandwidth.GRAIN * (3 if device == "cpu" else 1)
    words = np.random.default_rng(0).integers(0, 1 << 32, nbytes // 4, np.uint32)
    sums = opened.upload(np.zeros(bandwidth.sums_bytes(opened, nbytes), np.uint8))
    body = partial(bandwidth.read, streams, 512)
    bandwidth.prepare(opened, body, [opened.upload(words.view(np.uint8))], sums, None)()
    assert opened.read(sums, sums.nbytes).view(np.uint32).sum(dtype=np.uint32) == words.sum(dtype=np.uint32)


def test_bandwidth_is_the_bytes_over_the_best_ways_usual_time(monkeypatch):
    tries, ways = bandwidth.FINAL_TRIES, len(bandwidth.STREAMS) * len(bandwidth.AHEAD)
    seconds = [4] * ways * bandwidth.TRIES + [1] + [2] * (tries - 1) + [4] * tries * bandwidth.FINALISTS
    clock = iter(np.cumsum([[0, each] for each in seconds]).tolist())
    monkeypatch.setattr(bandwidth, "perf_counter", lambda: next(clock))
    assert read_bandwidth("cpu", 2, 3 * bandwidth.GRAIN) == 3 * bandwidth.GRAIN / 2

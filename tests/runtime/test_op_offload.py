"""A split model's matrices in system memory are sent to the GPU for long prompts."""

import pytest
from support import devices, numpy_llama, tiny, variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit.backends import get_device
from ggjit.backends.cpu.runtime import CpuDevice
from ggjit.backends.cpu.target import host
from ggjit.runtime import op_offload
from ggjit.runtime.model_loader import model_settings
from ggjit.weights.convert import open_model

GREEDY = {"temperature": 0, "ignore_eos": True}
VARIANTS = variants.everything()
pytestmark = pytest.mark.xdist_group("models")


class Card(CpuDevice):
    """A second CPU, which gives the same bits. It has only so much memory, and counts the bytes that it is sent."""

    maps_files, takes_offload = False, True

    def __init__(self, free=1 << 40):
        super().__init__(host())
        self.name, self.free, self.allocated, self.received, self.refusals = "card", free, 0, 0, 0

    def free_bytes(self):
        return self.free

    def allocate(self, nbytes, lasting=False):
        if self.refusals:
            self.refusals -= 1
            raise gg.OutOfMemoryError("the card is full")
        self.allocated += nbytes
        return super().allocate(nbytes)

    allocate_unpooled = allocate

    def write(self, buffer, data, offset=0):
        self.received += data.size
        super().write(buffer, data, offset)


def offload_of(model):
    return model._engine.get_executor().runner.offload


@pytest.mark.parametrize(
    ("repack", "dtype"), [(True, "q4_0"), pytest.param(False, "f16", marks=pytest.mark.exhaustive)]
)
def test_webgpu_reads_the_prompt_and_the_cpu_goes_on_from_its_cache(tmp_path, monkeypatch, repack, dtype):
    gpu, folder = get_device(devices.need("webgpu")), tiny.build(tmp_path, "tied", layers=3)
    monkeypatch.setattr(gpu, "takes_offload", True)
    file = open_model(folder, dtype)
    exact = numpy_llama.logits(file.metadata, {name: x.numpy() for name, x in file.tensors.items()}, tiny.IDS)
    with gg.load(folder, dtype, "cpu", repack=repack) as alone:
        expected, answer = alone.logits(tiny.IDS), alone.generate(tiny.IDS[:40], 6, logprobs=0, **GREEDY)
    with gg.load(folder, dtype, gpu, gpu_layers=1, repack=repack) as model:
        on_cpu = [
            step.name for each in offload_of(model).program.programs for step in each.launched if each.device != gpu
        ]
        assert [name for name in on_cpu if "mul_mat" in name] == []
        assert sum("attention" in name for name in on_cpu) == 2
        before = gpu.counts["launches"]
        model.logits(tiny.IDS[:31])
        short, before = gpu.counts["launches"] - before, gpu.counts["launches"]
        error = variants.error(model.logits(tiny.IDS), exact)
        assert error < 1.25 * variants.error(expected, exact) + TOLERANCE  # of rounding activations to int8
        assert gpu.counts["launches"] - before > 2 * short
        assert model.generate(tiny.IDS[:40], 6, **GREEDY).tokens == answer.tokens


@pytest.mark.exhaustive
@pytest.mark.slow
def test_experts_are_sent_once_each_has_enough_tokens(tmp_path, monkeypatch):
    gpu, folder = get_device(devices.need("webgpu")), variants.build(tmp_path, "qwen3moe")
    monkeypatch.setattr(gpu, "takes_offload", True)
    settings = model_settings(open_model(folder).metadata)
    least = -(-32 * settings.count("expert_count") // settings.count("expert_used_count"))
    ids = (IDS * 9)[:least]
    with gg.load(folder, "q8_0", "cpu") as alone:
        expected = alone.logits(ids)
    with gg.load(folder, "q8_0", gpu, cpu_moe=True) as model:
        assert offload_of(model).min_tokens == least
        assert variants.error(model.logits(ids), expected) < 0.02


QUICK = ("qwen35",)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.exhaustive) for n in VARIANTS]
)
def test_every_architecture_keeps_its_results(tmp_path, monkeypatch, name):
    monkeypatch.setattr(op_offload, "MIN_TOKENS", 2)
    with gg.load(variants.build(tmp_path, name), device=["cpu", Card()], cpu_moe=True) as model:
        assert offload_of(model).program
        assert offload_of(model).min_tokens <= len(IDS)
        results = model.hidden_states(IDS, -1)[0] if VARIANTS[name].encoder else model.logits(IDS)
    assert variants.error(variants.sample(results), variants.reference(name)["logits"]) < TOLERANCE


def test_memory_does_not_grow_with_the_layers_and_each_matrix_is_sent_once(tmp_path):
    taken, sent = [], []
    for layers in (3, 6):
        with gg.load(
            tiny.build(tmp_path / str(layers), "wide", layers=layers), "q8_0", card := Card(), gpu_layers=1
        ) as model:
            before = card.received
            model.generate(tiny.IDS[:32], 1)
            taken.append(card.allocated)
            sent.append(card.received - before)
    matrices = 256 * (256 + 2 * 128 + 256 + 3 * 512) * 34 // 32
    assert taken[1] - taken[0] < matrices / 10  # the norms' weights and the programs' own tables
    assert sent[1] - sent[0] == 3 * (matrices + 32 * 256 * 4)  # and attention's result


def test_a_card_without_room_is_sent_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("ggjit.runtime.memory_estimate.MemoryEstimate.check", lambda *_: None)
    with gg.load(tiny.build(tmp_path, "tied"), "q4_0", Card(free=1000), gpu_layers=1) as model:
        assert offload_of(model).program is None


@pytest.mark.parametrize("tokens", [40, 600])
def test_a_card_that_fills_leaves_the_prompt_to_the_cpu(tmp_path, tokens):
    """The shorter prompt fails in the pass, and the longer as the cache grows."""
    folder, ids = tiny.build(tmp_path, "tied"), (tiny.IDS * 8)[:tokens]
    with gg.load(folder, "q4_0", "cpu", context=700) as alone:
        expected = alone.generate(ids, 3, logprobs=1, **GREEDY)
    with gg.load(folder, "q4_0", card := Card(), gpu_layers=1, context=700) as model:
        model.generate(ids[::-1][: tokens - 30 if tokens < 512 else 512], 1)
        card.refusals, release = 99, offload_of(model).release  # it is full until the second program has gone
        offload_of(model).release = lambda error: (setattr(card, "refusals", 0), release(error))
        with pytest.warns(RuntimeWarning, match="read prompts for its layers alone, because the card is full"):
            found = model.generate(ids, 3, logprobs=1, **GREEDY)
        assert offload_of(model).program is None
    assert (found.tokens, found.logprobs) == (expected.tokens, expected.logprobs)

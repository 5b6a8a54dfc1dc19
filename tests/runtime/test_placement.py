"""Models whose layers or experts are on several devices, and what decides which."""

import functools
import weakref
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support import devices, variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit import dtypes
from ggjit.backends import get_device
from ggjit.backends.cpu.runtime import CpuDevice
from ggjit.backends.cpu.target import host
from ggjit.graph import multi_device
from ggjit.graph import placement as moves
from ggjit.runtime import device_selection, executor, placement
from ggjit.runtime.memory_estimate import MemoryEstimate
from ggjit.system import machine
from ggjit.weights.convert import open_model

VARIANTS = variants.everything()
GREEDY = {"temperature": 0, "ignore_eos": True}
pytestmark = pytest.mark.xdist_group("models")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: variants.build(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def twin():
    """A second CPU, which gives the same bits from kernels that are already compiled."""
    device = CpuDevice(host())
    device.name, device.maps_files = "twin", False
    return device


@pytest.mark.parametrize("name", variants.params(VARIANTS))
def test_every_architecture_can_be_cut_between_layers_and_from_its_experts(folders, twin, name):
    with gg.load(folders(name), device=["cpu", twin], cpu_moe=True) as model:
        assert model.device == "cpu,twin"
        results = model.hidden_states(IDS, -1)[0] if VARIANTS[name].encoder else model.logits(IDS)
    assert variants.error(variants.sample(results), variants.reference(name)["logits"]) < TOLERANCE


@pytest.mark.parametrize("name", ["llama3", "qwen35"])
def test_split_across_cpu_opencl_and_webgpu(folders, name):
    names = ["cpu", devices.need("opencl"), devices.need("webgpu")]
    with gg.load(folders(name), device="cpu") as alone:
        expected, answer = alone.logits(IDS), alone.generate(IDS[:40], 6, **GREEDY).tokens
        layers = alone._engine.get_executor().layers
    for listed in [names] if layers > 2 else [names[:2], names[1:]]:
        with gg.load(folders(name), device=listed) as model:
            assert model.device == ",".join(listed)
            assert variants.error(model.logits(IDS), expected) < TOLERANCE / 3
            assert model.generate(IDS[:40], 6, **GREEDY).tokens == answer


def test_one_activation_crosses_in_each_pass(folders, twin, monkeypatch):
    seen = []
    monkeypatch.setattr(multi_device, "carry", lambda nbytes, *rest: (seen.append(nbytes), moves.carry(nbytes, *rest)))
    with gg.load(folders("qwen35"), device=["cpu", twin]) as model:
        model.generate(IDS[:7], 3, **GREEDY)
        assert model.last_pass().launches > model.last_pass().launches_per_layer > 0
    assert seen == [4 * 64 * tokens for tokens in (7, 1, 1)]


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_batches_prefixes_and_states_keep_their_bits(folders, twin, name):
    prompts = [(IDS * 9)[:size] for size in (3, 45, 50, 600)]
    with gg.load(folders(name), device="cpu", context=700) as alone:
        expected, states = alone.generate_many(prompts, 5, logprobs=1, **GREEDY), alone.hidden_states(IDS)
    with gg.load(folders(name), device=[twin, "cpu"], context=700) as model:
        assert model.generate_many(prompts, 5, logprobs=1, **GREEDY) == expected
        np.testing.assert_array_equal(model.hidden_states(IDS), states)


@dataclass(eq=False)
class Card:
    name: str
    free: int | None
    maps_files = takes_offload = False

    def free_bytes(self):
        return self.free

    def info(self):
        return replace(get_device().info(), kind="discrete")

    def __str__(self):
        return self.name


def chosen(monkeypatch, frees, experts=0, auto=False, **options):
    """For 8 layers of 100 bytes and a cache of 20 each, and 50 at each end. Nothing is kept in reserve."""
    cards = {f"g{number}": Card(f"g{number}", free) for number, free in enumerate(frees)}
    monkeypatch.setattr(placement, "RESERVE", 0)
    monkeypatch.setattr(placement, "get_device", lambda name=None: cards.get(name) or get_device(name))
    monkeypatch.setattr(placement, "trained_context", lambda file: 64)
    monkeypatch.setattr(device_selection, "best_gpus", lambda raced: list(cards))
    monkeypatch.setattr(
        MemoryEstimate, "of", lambda *_: MemoryEstimate([100] * 8, [experts] * 8, [20] * 8, 64, 50, 50, False)
    )
    wanted = placement.Placement.parse("auto" if auto else options.pop("device", list(cards)), **options)
    return (str(split) for split, _ in wanted.splits(None, placement.LoadOptions(None, None, True, dtypes.F16)))


@pytest.mark.parametrize(
    ("frees", "options", "expected"),
    [
        ([1060], {"auto": True}, "layers 0 to 7 on g0"),
        ([None], {"auto": True}, "layers 0 to 7 on g0"),
        ([1059], {"auto": True}, "layer 0 on cpu, layers 1 to 7 on g0"),
        ([169], {"auto": True}, "layers 0 to 7 on cpu"),
        ([500, 400], {"auto": True}, "layers 0 to 1 on cpu, layers 2 to 4 on g1, layers 5 to 7 on g0"),
        ([3060], {"auto": True, "experts": 1000}, "layers 0 to 7 on g0, the experts of layers 0 to 5 on cpu"),
        (
            [500],
            {"auto": True, "experts": 1000},
            "layers 0 to 4 on cpu, layers 5 to 7 on g0, the experts of layers 5 to 7 on cpu",
        ),
        ([9999], {"auto": True, "gpu_layers": 3}, "layers 0 to 4 on cpu, layers 5 to 7 on g0"),
        ([9999], {"gpu_layers": 0}, "layers 0 to 7 on cpu"),
        ([9999], {"gpu_layers": -1, "cpu_moe": True}, "layers 0 to 7 on g0"),
        ([9999], {"cpu_moe": 1, "experts": 9}, "layers 0 to 7 on g0, the experts of layer 0 on cpu"),
        ([9999, 9999], {}, "layers 0 to 3 on g0, layers 4 to 7 on g1"),
        ([9999, 9999], {"tensor_split": [3, 1]}, "layers 0 to 5 on g0, layers 6 to 7 on g1"),
        ([9999, 9999], {"gpu_layers": 4}, "layers 0 to 3 on cpu, layers 4 to 5 on g0, layers 6 to 7 on g1"),
        ([300], {"device": "g0, cpu"}, "layers 0 to 1 on g0, layers 2 to 7 on cpu"),
    ],
)
def test_where_layers_go(monkeypatch, frees, options, expected):
    assert next(chosen(monkeypatch, frees, **options)) == expected


def test_a_split_keeps_room_to_send_the_cpus_matrices(monkeypatch):
    monkeypatch.setattr(Card, "takes_offload", True)
    assert next(chosen(monkeypatch, [1060], auto=True)) == "layers 0 to 7 on g0"
    assert next(chosen(monkeypatch, [1059], auto=True)) == "layers 0 to 1 on cpu, layers 2 to 7 on g0"


def test_auto_retreats_to_the_cpu_in_steps(monkeypatch):
    tried = list(chosen(monkeypatch, [None], auto=True))
    assert tried[:2] == ["layers 0 to 7 on g0", "layers 0 to 2 on cpu, layers 3 to 7 on g0"]
    assert tried[-1] == "layers 0 to 7 on cpu"


def test_auto_loads_again_when_a_gpu_has_less_room_than_it_said(folders, twin, monkeypatch):
    def load_network(file, split, *rest):
        if split.layers[0] is twin:
            raise gg.OutOfMemoryError("full")
        return executor.load_network(file, split, *rest)

    monkeypatch.setattr(device_selection, "best_gpus", lambda raced: [twin])
    monkeypatch.setattr(placement, "load_network", load_network)
    with pytest.warns(
        RuntimeWarning, match="more than is free on twin, so it has layer 0 on cpu, layer 1 on twin"
    ) as seen:
        model = gg.load(folders("llama3"))
    assert [each.filename for each in seen] == [__file__]
    assert variants.error(variants.sample(model.logits(IDS)), variants.reference("llama3")["logits"]) < TOLERANCE


def test_what_a_failed_load_took_is_free_for_the_next(folders, twin, monkeypatch):
    loaded = weakref.WeakSet()

    def load_network(file, split, *rest):
        if split.layers[0] is twin:
            loaded.add(weights := twin.allocate(16))
            raise gg.OutOfMemoryError(f"full after {weights.nbytes} bytes")
        return executor.load_network(file, split, *rest)

    monkeypatch.setattr(twin, "free_bytes", lambda: 0 if loaded else 1 << 30)
    monkeypatch.setattr(device_selection, "best_gpus", lambda raced: [twin])
    monkeypatch.setattr(placement, "load_network", load_network)
    with pytest.warns(RuntimeWarning, match="layer 0 on cpu, layer 1 on twin"):
        gg.load(folders("llama3"))


def test_a_model_that_will_not_fit_is_refused_before_it_loads(folders, monkeypatch):
    nbytes = sum(x.dtype.nbytes(x.size) for x in open_model(folders("qwen3")).tensors.values())
    monkeypatch.setattr(machine, "free_memory", lambda: nbytes // 2)
    assert gg.load(folders("qwen3"), device="cpu", repack=False).logits([1]).shape[0] == 1
    monkeypatch.delattr(placement, "load_network")
    with pytest.raises(gg.OutOfMemoryError, match=r"weights need 0\.\d MB on cpu.*repack=False"):
        gg.load(folders("qwen3"), device="cpu")


def test_a_context_that_will_not_fit_is_refused_with_its_size(folders, monkeypatch):
    monkeypatch.delattr(placement, "load_network")
    # Two layers keep a key and a value of 2 heads of 32, in 2 bytes each.
    with pytest.raises(gg.OutOfMemoryError, match=r"1,000,000,000,000 tokens needs 512,000\.0 GB on cpu"):
        gg.load(folders("qwen3"), device="cpu", context=10**12, cache_type="f16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": []}, "a list of names"),
        ({"device": ["cpu", "abacus"]}, "abacus"),
        ({"gpu_layers": 1.5}, "gpu_layers"),
        ({"cpu_moe": -1}, "cpu_moe"),
        ({"device": "cpu", "tensor_split": [0]}, "list of shares"),
        ({"device": "cpu", "tensor_split": "1"}, "list of shares"),
        ({"tensor_split": [1, 1]}, "0 devices were named"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_looked_for(options, message):
    with pytest.raises(gg.Error, match=message):
        gg.load("absent.gguf", **options)


def test_a_device_says_how_much_is_free(device):
    assert 1 << 20 < (get_device(device).free_bytes() or 1 << 30) < 1 << 50

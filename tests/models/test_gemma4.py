"""What the tests of every architecture do not reach in Gemma 4."""

from dataclasses import replace

import numpy as np
import pytest
from support import tiny, variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit.backends import get_device
from ggjit.backends.cpu.runtime import CpuDevice
from ggjit.backends.cpu.target import host
from ggjit.graph import dims
from ggjit.nn.shared_cache import SharedAttention
from ggjit.runtime.executor import BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.runtime.layer_split import Split
from ggjit.runtime.model_runner import ModelRunner
from ggjit.weights.convert import open_model

pytestmark = pytest.mark.xdist_group("models")

CONFIG = variants.everything()["gemma4"].config
LAYERS, CACHING = 6, 4


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return open_model(variants.build(tmp_path_factory.mktemp("gemma4"), "gemma4"))


@pytest.fixture(scope="module")
def twin():
    """A second CPU, which stands in for a GPU."""
    device = CpuDevice(host())
    device.name, device.maps_files = "twin", False
    return device


def check(run):
    """`run(tokens, wanted)` continues one sequence."""
    logits = np.concatenate([run(IDS[:40], 0), run(IDS[40:70], 5), run(IDS[70:], 10)])
    assert variants.error(variants.sample(logits), variants.reference("gemma4")["logits"][65:]) < TOLERANCE


def check_network(network):
    executor, sequence = LocalExecutor(network, 1), SequenceState()
    check(lambda tokens, wanted: executor([BatchEntry(sequence, tokens, wanted)]))


def test_layers_that_share_caches_have_none_and_run_only_for_wanted_rows(file, monkeypatch):
    seen, call = [], SharedAttention.__call__

    def watched(self, x, batch):
        seen.append(x.shape[0] == batch.rows.shape[0] != batch.tokens.shape[0])
        return call(self, x, batch)

    monkeypatch.setattr(SharedAttention, "__call__", watched)
    check_network(network := load_network(file, get_device("cpu"), repack=True))
    assert seen == [True] * (LAYERS - CACHING)
    assert [state.layer for state in network.states] == [f"blk.{number}" for number in range(CACHING)]


@pytest.mark.parametrize(("cut", "copies"), [(1, 0), (3, 1), (4, 2), (5, 1)])
def test_a_later_device_copies_the_caches_that_it_reads(file, twin, cut, copies):
    network = load_network(file, Split((twin,) * cut + (get_device("cpu"),) * (LAYERS - cut)), repack=True)
    assert len(network.states) == CACHING + copies
    check_network(network)


def test_so_does_a_later_stage(file):
    """Three stages, of which the second passes on keys and values that only the third reads."""
    cpu, stages, shapes = get_device("cpu"), [], {}
    for own in (range(4), range(4, 5), range(5, 6)):
        split = Split(tuple(cpu if number in own else None for number in range(LAYERS)))
        stages.append(ModelRunner(load_network(file, split, repack=True), 1, shapes))
        shapes = stages[-1].results
    driver, sequence = LocalExecutor(load_network(file, cpu, repack=True), 1), SequenceState()

    def run(tokens, wanted):
        (indices, counts), given = driver._indices([BatchEntry(sequence, tokens, wanted)]), []
        for stage in stages:
            sizes = [[dims.resolve(n, stage.sizes(counts)) for n in shape] for shape in stage.results.values()]
            stage.run(indices, counts, given, given := [cpu.allocate(4 * int(np.prod(each)) + 4) for each in sizes])
        sequence.advance(tokens)
        return cpu.read(given[0], 4 * wanted * tiny.VOCAB).view(np.float32).reshape(wanted, tiny.VOCAB)

    check(run)


def test_the_per_layer_table_is_neither_copied_nor_sent_to_a_device(file, twin, monkeypatch):
    table, tables, get_rows = file.tensors["per_layer_token_embd.weight"], [], gg.ops.get_rows
    monkeypatch.setattr(gg.ops, "get_rows", lambda rows, ids: tables.append(rows._ref.node) or get_rows(rows, ids))
    check_network(
        load_network(replace(file, tensors={**file.tensors, "per_layer_token_embd.weight": table}), twin, True)
    )
    assert table._ref.node in tables
    assert table.device == "cpu"


def test_a_checkpoint_may_have_keys_and_values_in_layers_that_do_not_use_them(tmp_path):
    shapes = variants.reference("gemma4")["shapes"]
    unused = {name.replace(".2.", ".4."): shape for name, shape in shapes.items() if ".2.self_attn." in name}
    assert len(unused.keys() - shapes.keys()) == 3
    check_network(
        load_network(open_model(variants.build(tmp_path, "gemma4", shapes | unused)), get_device("cpu"), True)
    )


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"per_layer_config": {"01": {"sliding_window": 3}}}, "sliding_window"),
        ({"per_layer_config": {"1": {"head_dim": 64}}}, "head_dim"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "rope_type"),
        ({"vocab_size_per_layer_input": 7}, "vocab_size_per_layer_input"),
        ({"num_kv_shared_layers": 5, "use_double_wide_mlp": False}, "num_kv_shared_layers"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(tmp_path, changes, named):
    tiny.write_json(variants.build(tmp_path, "gemma4") / "config.json", CONFIG | changes)
    with pytest.raises(gg.Error, match=named):
        gg.load(tmp_path, device="cpu")

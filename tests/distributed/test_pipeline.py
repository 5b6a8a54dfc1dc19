"""A model in stages on two nodes, beside the same model in one process."""

import itertools
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from support import adapters, cluster, tiny, variants
from support.edited import Edited, assert_follows

import ggjit as gg
from ggjit import convert
from ggjit.cli import main
from ggjit.distributed import actors, pipeline
from ggjit.runtime.placement import LoadOptions, Placement
from ggjit.weights.convert import open_model

IDS = np.random.RandomState(5).randint(3, tiny.VOCAB, 700).tolist()
PROMPTS = [IDS[start : start + size] for start, size in ((0, 1), (0, 70), (0, 90), (1, 33), (2, 600))] + [IDS[:5] * 6]
OPTIONS = {"max_tokens": 9, "temperature": 0, "ignore_eos": True, "logprobs": 1}
pytestmark = pytest.mark.xdist_group("ray")


def outline(answers):
    return [(each.tokens, each.logprobs) for each in answers]


@pytest.mark.parametrize("name", ["llama", "qwen"])
def test_two_nodes_give_one_devices_logits(pair, name):
    staged, whole = pair(name)
    assert len({each.node for each in cluster.stages(staged)}) == 2
    np.testing.assert_array_equal(staged.logits(IDS), whole.logits(IDS))
    if name == "llama":
        assert tiny.logits_error(staged.logits(tiny.IDS), "bf16") < 3e-3
    else:
        expected = variants.reference("qwen35")["logits"]
        assert variants.error(variants.sample(staged.logits(variants.IDS)), expected) < variants.TOLERANCE


@pytest.mark.parametrize("name", ["llama", "qwen"])
def test_batches_prefixes_and_states_are_as_in_one_process(pair, name):
    staged, whole = pair(name)
    expected = outline(whole.generate_many(PROMPTS, **OPTIONS))
    for _ in range(2):  # the second from kept prefixes
        assert outline(staged.generate_many(PROMPTS, **OPTIONS)) == expected
    state = staged.save_state(IDS[100:150])
    staged.generate(IDS[200:210], 2)
    staged.restore_state(state)
    answer = staged.generate(IDS[100:160], **OPTIONS)
    assert outline([answer]) == outline([whole.generate(IDS[100:160], **OPTIONS)])
    assert answer.cached_tokens >= 50
    repeating = [[5] * 30] * 3  # which two stages share unevenly
    options = {**OPTIONS, "max_tokens": 20, "logit_bias": {5: 100}}
    assert outline(staged.generate_many(repeating, **options)) == outline(whole.generate_many(repeating, **options))
    stats = staged.stats()
    assert (stats.drafted_tokens > 0) == (name == "qwen")
    assert stats.cache_bytes > 0
    assert staged.last_pass().launches >= whole.last_pass().launches


def test_hidden_states_and_embeddings(pair):
    staged, whole = pair("llama")
    np.testing.assert_array_equal(staged.hidden_states(IDS[:70]), whole.hidden_states(IDS[:70]))
    np.testing.assert_array_equal(staged.embed(PROMPTS, pooling="last"), whole.embed(PROMPTS, pooling="last"))


def test_activations_do_not_pass_through_the_driver(pair, monkeypatch):
    import ray

    staged, fetched, get = pair("llama")[0], [], ray.get
    monkeypatch.setattr(ray, "get", lambda *args, **options: fetched.append(got := get(*args, **options)) or got)
    staged.logits(IDS[:7])
    assert [each.nbytes for (results,) in fetched for each in results] == [4 * 7 * tiny.VOCAB]


def test_the_command_takes_the_option_and_frees_its_stages(nodes, llama, capsys):
    import ray

    def run(*more):
        with pytest.raises(SystemExit) as ended:
            main(["run", str(llama), "-p", "Hello", "--temp", "0", "-n", "8", "--device", "cpu", *more])
        return ended.value.code, *capsys.readouterr()

    before = ray.util.placement_group_table().keys()
    code, out, err = run("--stages", "2", "--ray-address", nodes.address)
    assert (code, out) == (0, run()[1])
    assert "layer 2 on cpu at " in err
    assert [each["state"] for key, each in ray.util.placement_group_table().items() if key not in before] == ["REMOVED"]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_another_process_joins_by_the_address(nodes, llama, pair):
    command = [sys.executable, "-m", "ggjit", "run", llama, "--raw", "-p", "Hello", "--temp", "0", "-n", "8"]
    done = subprocess.run(
        [*command, "--device", "cpu", "--stages", "1", "--ray-address", nodes.address], capture_output=True, timeout=300
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1), done.stderr
    assert done.stdout.decode().strip() == pair("llama")[1].generate("Hello", 8, 0).text.strip()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_adapters_quantizing_and_a_middle_stage_and_then_closing(nodes, llama, tmp_path, monkeypatch):
    lora = adapters.write(tmp_path / "a.gguf", "llama", adapters.random_tensors(adapters.matrices(open_model(llama))))
    monkeypatch.chdir(llama.parent)  # which the stages' is not
    options = {"quant": "q8_0", "device": "cpu", "lora": (lora, 0.5), "cache_type": "f16"}
    width = open_model(llama).tensors[adapters.TABLE].shape[1]
    adapters.write_control_vector(options.setdefault("control_vectors", tmp_path / "v.gguf"), [1, 2], width)
    with gg.load(llama.name, stages=3, **options) as staged:
        whole = gg.load(llama, **options)
        for choice in ({}, {"lora": {0: -1}, "control_vectors": {0: 2}}):
            np.testing.assert_array_equal(staged.logits(IDS[:40], **choice), whole.logits(IDS[:40], **choice))
        pids = [each.pid for each in cluster.stages(staged)]
    staged.close()
    with pytest.raises(gg.ArgumentError, match="closed"):
        staged.logits([1])
    deadline = time.monotonic() + 60
    while any(os.path.exists(f"/proc/{pid}") for pid in pids):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["bert", "gemma3", "deepseek-v3", "zaya1", "gpt2", "gpt-oss", "qwen35moe"])
def test_other_architectures(nodes, tmp_path, name):
    folder = variants.build(tmp_path, name)
    with gg.load(folder, device="cpu", stages=2) as staged, gg.load(folder, device="cpu") as whole:
        np.testing.assert_array_equal(staged.hidden_states(variants.IDS), whole.hidden_states(variants.IDS))
        if name != "bert":
            prompts = [each[:60] for each in PROMPTS]
            assert outline(staged.generate_many(prompts, **OPTIONS)) == outline(whole.generate_many(prompts, **OPTIONS))


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("quant", [None, "q8_0"])
def test_each_stages_peak_memory_is_about_its_share(nodes, tmp_path_factory, pair, quant):
    folder = tmp_path_factory.getbasetemp() / "large"
    if not folder.exists():
        tiny.build(folder, "wide", width=1024, hidden=4096, heads=16, kv_heads=4, layers=16)  # conversion adds 30 MB
    size = sum(each.dtype.nbytes(each.size) for each in open_model(folder, quant).tensors.values())
    gg.load(folder, quant, "cpu").generate(IDS[:8], 2)  # so that the stages find their kernels compiled
    empty = max(each.peak for each in cluster.stages(pair("llama")[0]))
    with gg.load(folder, quant, "cpu", stages=2) as staged:
        staged.generate(IDS[:8], 2)
        shares = [(each.peak - empty) / size for each in cluster.stages(staged)]
    assert all(0.25 < share < 0.7 for share in shares), shares


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [("differs", gg.FileError, "a different model on the node"), ("lacks", gg.NotFoundError, "lacks the model")],
)
def test_a_node_with_another_file_or_none(llama, tmp_path, fault, kind, message):
    """The stage's own check, on what it would be sent."""
    from ggjit.distributed.stage_actor import StageActor, StageSpec, fingerprint

    path = convert(llama, tmp_path / "model.gguf")
    order = StageSpec(str(path), fingerprint(str(path)), None, (), {}, {"device": "cpu"}, 1, None, True, "f16")
    assert StageActor().load(order, range(1, 2), 1).placement == "layer 1 on cpu"
    if fault == "lacks":
        path.unlink()
    else:  # with the same shapes and settings, as a fine-tuned one has
        shutil.move(convert(tiny.build(tmp_path / llama.name, "bf16", seed=99), tmp_path / "other.gguf"), path)
    error = StageActor().load(order, range(1, 2), 1)
    assert type(error) is kind
    assert message in str(error)


def test_stages_follow_overrides(nodes, llama):
    options = {"device": "cpu", "kv_overrides": {"llama.rope.freq_base": 50.0}}
    with gg.load(llama, stages=2, **options) as staged, gg.load(llama, **options) as whole:
        np.testing.assert_array_equal(staged.logits(IDS[:40]), whole.logits(IDS[:40]))


def test_a_stages_error_keeps_its_class(nodes, llama):
    with pytest.raises(gg.Error) as own:
        gg.load(llama, device="abacus")
    with pytest.raises(gg.Error) as staged:
        gg.load(llama, device="abacus", stages=1)
    assert (type(staged.value), str(staged.value)) == (type(own.value), str(own.value))


def test_waiting_for_resources_is_bounded(nodes, llama, monkeypatch):
    monkeypatch.setattr(actors, "START_SECONDS", 0.5)
    monkeypatch.setattr(actors, "CPU_CLAIM", 1000)
    with pytest.raises(gg.DeviceError, match="did not start the stages"):
        gg.load(llama, stages=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": 0}, "stages"),
        ({"stages": 1.5}, "stages"),
        ({"stages": 4}, "3 layers, too few for 4"),
        ({"stages": 2, "gpu_layers": "x"}, "gpu_layers"),
        ({"ray_address": "127.0.0.1:1"}, "give their number"),
        ({"stages": 2, "ray_address": "127.0.0.1:1"}, "has joined the Ray cluster at"),
        ({"stages": 2, "ray_address": "nowhere"}, "HOST:PORT"),
        ({"stages": 2, "ray_address": 5}, "HOST:PORT"),
    ],
)
def test_refusals(nodes, llama, options, message):
    with pytest.raises(gg.ArgumentError, match=message):
        gg.load(llama, **options)


def test_a_stage_is_checked_for_room_for_its_own_part_alone(tmp_path, monkeypatch):
    file, cpu = open_model(tiny.build(tmp_path, layers=4)), gg.backends.get_device()
    sizes = {name: each.dtype.nbytes(each.size) for name, each in file.tensors.items()}
    layer = sum(size for name, size in sizes.items() if name.startswith("blk.0."))

    def load(layers, free):
        monkeypatch.setattr(cpu, "free_bytes", lambda: free)
        return Placement.parse("cpu").build(file, LoadOptions(1, None, True, gg.dtypes.F16), lambda each: each, layers)

    for layers, needed in ((range(2), 2 * layer), (range(3, 4), layer + sizes["output.weight"])):
        assert len(load(layers, needed).states) == len(load(None, 1 << 30).states) * len(layers) // 4
        with pytest.raises(gg.OutOfMemoryError):
            load(layers, needed - 1)


def test_layers_are_divided_as_evenly_as_bytes_allow():
    random = np.random.RandomState(0)
    for count in range(1, 9):
        sizes = (random.randint(0, 12, count) ** 2).tolist()
        for stages in range(1, count + 1):
            runs = pipeline.partition_layers(sizes, stages)
            assert [number for run in runs for number in run] == list(range(count))
            assert sum(map(bool, runs)) == len(runs) == stages
            cuts = (
                itertools.pairwise((0, *each, count)) for each in itertools.combinations(range(1, count), stages - 1)
            )
            best = min(max(sum(sizes[a:b]) for a, b in each) for each in cuts)
            assert max(sum(sizes[run.start : run.stop]) for run in runs) == best


@pytest.mark.parametrize(
    ("nodes_have", "stages", "free", "each"),
    [([4], 2, 4, 2), ([1], 2, 1, 0), ([2, 2, 0], 2, 4, 2), ([2, 0], 2, 2, 0), ([2, 2], 2, 1, 0), ([], 2, 0, 0)],
)
def test_stages_get_whole_gpus_where_all_can(nodes_have, stages, free, each):
    assert actors.gpus_per_stage([{"GPU": count} for count in nodes_have], stages, free) == each


@pytest.mark.exhaustive
@pytest.mark.slow
def test_stages_widen_their_cache_and_follow_longrope(nodes, tmp_path):
    edited = Edited.of(tmp_path, **{"rope.scaling.original_context_length": 40})
    arrays, short = edited.arrays, edited.arrays.pop("rope_freqs.weight")
    arrays |= {"rope_factors_short.weight": short, "rope_factors_long.weight": short * 3}
    arrays["blk.0.attn_v.weight"][3] *= 1e8
    arrays["blk.0.attn_output.weight"][:, [3, 35]] /= 1e8

    def logits(ids):
        factors = short * 3 if len(ids) > 40 else short
        return Edited(tmp_path, edited.metadata, arrays | {"rope_freqs.weight": factors}).logits(ids)

    with edited.load(stages=2) as staged:
        prompts = [IDS[:9], IDS[:36], IDS[:50]]
        for prompt, answer in zip(prompts, staged.generate_many(prompts, **OPTIONS), strict=True):
            assert_follows(answer, prompt, logits, 1e-3)
        assert variants.error(staged.logits(IDS[:40]), logits(IDS[:40])) < 1e-4
        assert np.isfinite(staged.hidden_states(IDS[:9])).all()

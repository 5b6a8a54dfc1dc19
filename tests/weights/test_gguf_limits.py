"""Files past each limit are refused quickly and in little memory, even where all that comes before is at its own."""

import re
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import capped, variants
from support.raw_gguf import entry, key, pack, string

import ggjit as gg
from ggjit.gguf import spec
from ggjit.weights.convert import open_model

pytestmark = [capped.needs_a_cap, pytest.mark.xdist_group("gguf limits")]


def array(name, kind, count, item=b""):
    return key(name, 9, struct.pack("<IQ", kind, count) + item * count)


def llama(path, width=2, hidden=2, heads=1, vocab=4, experts=0, layers=1, **settings):
    """A whole model, with heads of 2."""
    stack, exps = ((experts,), "_exps") if experts else ((), "")
    block = {"attn_norm": (width,), "ffn_norm": (width,), "attn_output": (width, 2 * heads)}
    block |= {f"attn_{each}": (2 * heads, width) for each in "qkv"}
    block |= {f"ffn_{each}{exps}": (*stack, hidden, width) for each in ("gate", "up")}
    block |= {f"ffn_down{exps}": (*stack, width, hidden)} | ({"ffn_gate_inp": (experts, width)} if experts else {})
    shapes = {f"blk.{number}.{name}": shape for number in range(layers) for name, shape in block.items()}
    shapes |= {"token_embd": (vocab, width), "output_norm": (width,)}
    own = {"block_count": layers, "context_length": 64, "embedding_length": width, "feed_forward_length": hidden}
    own |= {"attention.head_count": heads, "attention.key_length": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    own |= {"expert_count": experts, "expert_used_count": experts, **settings}
    metadata = {"general.architecture": "llama"} | {f"llama.{name}": value for name, value in own.items()}
    gg.save_gguf(path, {f"{name}.weight": np.ones(shape, "f2") for name, shape in shapes.items()}, metadata)


def changed(name, changes):
    def write(path):
        file = open_model(variants.build(path.parent / name, name))
        tensors = {key: np.zeros(x.shape, "f2") for key, x in file.tensors.items()}
        # A stored pipeline would be used in place of the tokenizer keys that some cases change.
        metadata = {key: value for key, value in file.metadata.items() if key != "tokenizer.ggml.pipeline"}
        gg.save_gguf(path, tensors, metadata | changes)

    return write


def header(keys, entries=()):
    return lambda path: path.write_bytes(pack(keys(), [entry(b"%d" % number, [0]) for number in entries]))


def model(**sizes):
    return lambda path: llama(path, **sizes)


def shards(path):
    for number in (2, 1):
        keys = [key(b"split.no", 0, bytes([number - 1])), key(b"split.count", 0, b"\2")]
        content = pack([*keys, array(b"a", 0, spec.MAX_ELEMENTS, b"\0")])
        (shard := path.with_name(f"m-0000{number}-of-00002.gguf")).write_bytes(content)
    path.symlink_to(shard)


def crowded(path):
    keys = [
        array(b"a", 8, spec.MAX_ELEMENTS - spec.MAX_NESTED, string(b"")),
        array(b"b", 9, spec.MAX_NESTED, bytes(12)),
    ]
    keys += [key(b"%d" % number, 0, b"\0") for number in range(spec.MAX_KEYS - 2)]
    entries = [entry(b"%d" % number, [0]) for number in range(spec.MAX_TENSORS - 1)]
    path.write_bytes(pack(keys, [*entries, entry(b"last", [1] * 7)]))


def wide_text():
    """Python keeps four bytes for each of its characters."""
    return string("\N{LLAMA}".encode().ljust(spec.MAX_STRING_BYTES))


def delta_states(path):
    size, block = 4096, {"attn_qkv": (3 * 4096, 2), "attn_gate": (4096, 2), "ssm_beta": (1, 2), "ssm_alpha": (1, 2)}
    block |= {"ssm_conv1d": (3 * size, 2), "ssm_norm": (size,), "ssm_out": (2, size), "attn_norm": (2,)}
    block |= {"post_attention_norm": (2,), **{f"ffn_{each}": (2, 2) for each in ("gate", "up", "down")}}
    shapes = {f"blk.0.{name}.weight": shape for name, shape in block.items()}
    shapes |= {"blk.0.ssm_dt.bias": (1,), "blk.0.ssm_a": (1,), "token_embd.weight": (4, 2), "output_norm.weight": (2,)}
    own = dict.fromkeys(("block_count", "attention.head_count", "ssm.group_count", "ssm.time_step_rank"), 1)
    own |= dict.fromkeys(("context_length", "embedding_length", "feed_forward_length", "ssm.conv_kernel"), 2)
    own |= {"ssm.state_size": size, "ssm.inner_size": size, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {"general.architecture": "qwen35"} | {f"qwen35.{name}": value for name, value in own.items()}
    gg.save_gguf(path, {name: np.ones(shape, "f2") for name, shape in shapes.items()}, metadata)


ONE_MORE = array(b"z", 0, 1, b"\0")
CASES = {
    "empty strings": (header(lambda: [array(b"a", 8, spec.MAX_ELEMENTS, string(b"")), ONE_MORE]), "array elements"),
    "short strings": (header(lambda: [array(b"a", 8, spec.MAX_ELEMENTS, string(b"abc")), ONE_MORE]), "array elements"),
    "floats": (header(lambda: [array(b"a", 12, spec.MAX_ELEMENTS, bytes(8)), ONE_MORE]), "array elements"),
    "shards": (shards, "array elements"),
    "nested": (header(lambda: [array(b"%d" % n, 9, spec.MAX_NESTED, bytes(12)) for n in range(60)]), "nested arrays"),
    "header": (header(lambda: [key(name, 8, wide_text()) for name in (b"a", b"b")]), "header past the limit"),
    "everything": (crowded, "7 axes"),
    "names": (header(lambda: [key(b"%60000d" % n, 0, b"\0") for n in range(100)]), "bytes of names"),
    "keys": (header(lambda: [key(b"%d" % n, 0, b"\0") for n in range(spec.MAX_KEYS + 1)]), "keys, and the limit"),
    "tensors": (header(list, range(spec.MAX_TENSORS + 1)), "tensors, and the limit"),
    "layers": (model(block_count=1025), "block_count.* to 1,024"),
    "heads": (model(heads=1025), "head_count.* to 1,024"),
    "head size": (model(**{"attention.key_length": 2050}), "key_length.* to 2,048"),
    "group": (model(heads=129, **{"attention.head_count_kv": 1}), "limits are 128 heads"),
    "context": (model(context_length=1 << 31), "context_length.* to 2,147,483,647"),
    "window": (model(**{"attention.sliding_window": 1 << 63}), "sliding_window.* to 2,147,483,647"),
    "experts": (model(experts=4097), "expert_count.* to 4,096"),
    "experts of a token": (model(experts=4096, hidden=257), "limit is 1,048,576"),
    "side": (model(hidden=(1 << 18) + 1), "ffn_gate.*limit is 262,144"),
    "vocabulary": (model(vocab=(1 << 22) + 1), "token_embd.*limit is 4,194,304"),
    "gain": (model(**{"rope.scaling.type": "yarn", "rope.scaling.factor": np.exp(-10)}), "gain to be positive"),
    "states": (delta_states, "cache would take 201,474,048 bytes when empty"),
    "positions": (changed("bert", {"bert.context_length": (1 << 17) + 1}), "context_length.* to 131,072"),
    "odd rotation": (changed("zaya1-sliding", {"zaya1.rope.dimension_count_swa": 9}), "dimension_count_swa.*even"),
    "token": (changed("mistral", {"tokenizer.ggml.tokens": ["x" * 16385]}), "limit is 16,384"),
    "long name": (changed("mistral", {"tokenizer.ggml.pre": "x" * 10**6}), "^unknown pre-tokenizer.{0,999}$"),
}


@pytest.fixture(scope="module")
def outcomes():
    return capped.outcomes(__file__)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_past_a_limit(outcomes, case):
    _, message, lines = outcomes[case]
    assert re.search(CASES[case][1], message)
    assert lines < 20_000_000  # of Python executed


def test_the_largest_context_and_window_take_no_memory_until_used(tmp_path):
    llama(tmp_path / "m.gguf", context_length=2**31 - 1, **{"attention.sliding_window": 2**31 - 2})
    with gg.load(tmp_path / "m.gguf", device="cpu") as loaded:
        assert len(loaded.generate([0] * 40, 2).tokens) == 2
        assert loaded._engine.get_executor().cache.nbytes < 1 << 20


def test_what_could_not_be_read_back_is_not_written(tmp_path):
    for metadata in (dict.fromkeys("ab", [[]] * spec.MAX_NESTED), {f"{n:60000}": 0 for n in range(100)}):
        with pytest.raises(gg.ArgumentError, match="could not be read back"):
            gg.save_gguf(tmp_path / "x.gguf", {}, metadata)


def test_very_many_special_tokens():
    tokens = [chr(0x4E00 + number // 300) + chr(0x4E00 + number % 300) for number in range(90_000)]
    own = {"model": "llama", "tokens": ["a", *tokens], "token_type": [1] + [4] * len(tokens), "add_space_prefix": False}
    tokenizer = gg.Tokenizer({f"tokenizer.ggml.{name}": value for name, value in own.items()})
    assert tokenizer.encode(f"a{tokens[-1]}{tokens[7]}" * 5000, add_special=False) == [0, 90_000, 8] * 5000


def use(path):
    with gg.load(path, device="cpu", threads=1, repack=False) as loaded:
        loaded.generate("x", 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder) / f"{name}.gguf" for name in CASES}
        for name, (write, _) in CASES.items():
            write(paths[name])
        gg.load(paths["token"], device="cpu", threads=1, repack=False).close()  # compiles what sound weights need
        capped.report(paths, use)

"""Changing a GGUF header by its structure, so that a changed file still parses and reaches the code behind the reader.

The parser here is its own: the one under test must not decide which inputs it meets.
"""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import gguf

FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "B", 10: "Q", 11: "q", 12: "d"}
UINT32, FLOAT32, BOOL, STRING, ARRAY, INT64, FLOAT64 = 4, 6, 7, 8, 9, 11, 12
INTEGERS = [*range(10), 15, 16, 17, 24, 31, 32, 33, 48, 64, 96, 128, 255, 256, 320, 4096, -1, -2]
INTEGERS += [(1 << bits) + step for bits in (11, 12, 16, 20, 24, 30, 31, 32, 62, 63) for step in (-1, 0, 1)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 1 + 2e-7, 1.2e-38, 1e-45, 1e-9, 1e9, 3e38, math.inf, -math.inf, math.nan]
TEXTS = [b"", b" ", b"\0", b"\xff\xfe", b"a b c", b"<0xZZ>", b"<0x41>", b"\x1b[2J", b"{{", b"../x", b"a" * 300]
SOURCE = Path(__file__).parents[1] / "src" / "ggjit"


def _literals(*folders):
    """The words that the loader looks for: names of keys, tensors and choices."""
    text = "".join(path.read_text("utf-8") for folder in folders for path in sorted((SOURCE / folder).rglob("*.py")))
    return sorted({word.encode() for word in re.findall(r'["}]\.?([a-z][a-z0-9_.-]{2,48})"', text)})


WORDS = _literals("gguf", "models", "text")
_KNOWN = {v.replace("{arch}.", "") for c in vars(gguf.Keys).values() for v in getattr(c, "__dict__", {}).values()
          if isinstance(v, str)}  # fmt: skip
KEYS = [word for word in WORDS if word.decode() in _KNOWN or word.startswith((b"attention.", b"rope.", b"ssm."))]
KEYS += [b"tokenizer.ggml." + word for word in WORDS if f"tokenizer.ggml.{word.decode()}" in _KNOWN]
PARTS = [word for word in WORDS if word.startswith((b"attn_", b"ffn_", b"ssm_", b"rope_", b"output", b"exp_"))]


@dataclass
class Header:
    version: int
    keys: list  # [name, type, value]; an array's value is [type, items]
    tensors: list  # [name, sizes, type, offset]


def parse(data):
    """The header and its length. Raises ValueError if it is not whole."""
    at = 4

    def numbers(code, count=1):
        nonlocal at
        values = struct.unpack_from(f"<{count}{code}", data, at)
        at += count * struct.calcsize(code)
        return list(values)

    def value(kind):
        if kind == STRING:
            return numbers("s", numbers("Q")[0])[0]
        if kind != ARRAY:
            return numbers(FORMATS[kind])[0]
        inner, count = value(UINT32), value(10)
        return [inner, numbers(FORMATS[inner], count) if inner in FORMATS else [value(inner) for _ in range(count)]]

    try:
        version, (tensor_count, key_count) = value(UINT32), numbers("Q", 2)
        keys = [[value(STRING), kind := value(UINT32), value(kind)] for _ in range(key_count)]
        tensors = [[value(STRING), numbers("Q", value(UINT32)), value(UINT32), value(10)] for _ in range(tensor_count)]
    except (struct.error, KeyError, RecursionError, OverflowError):
        raise ValueError("not a whole header") from None
    return Header(version, keys, tensors), at


def _packed(kind, value, order):
    if kind == STRING:
        return struct.pack(order + "Q", len(value)) + value
    if kind == ARRAY:
        return struct.pack(order + "IQ", value[0], len(value[1])) + b"".join(
            _packed(value[0], item, order) for item in value[1]
        )
    if kind in (FLOAT32, FLOAT64):
        return struct.pack(order + FORMATS[kind], value)
    size = struct.calcsize(FORMATS[kind])
    return (value % (1 << 8 * size)).to_bytes(size, "little" if order == "<" else "big")


def pack(header, order="<"):
    parts = [b"GGUF", struct.pack(order + "IQQ", header.version, len(header.tensors), len(header.keys))]
    for name, kind, value in header.keys:
        parts += _packed(STRING, name, order), _packed(UINT32, kind, order), _packed(kind, value, order)
    for name, sizes, kind, offset in header.tensors:
        parts += _packed(STRING, name, order), _packed(UINT32, len(sizes), order)
        parts += *(_packed(10, size, order) for size in sizes), _packed(UINT32, kind, order), _packed(10, offset, order)
    return b"".join(parts)


def lay_out(header):
    """Puts the tensors one after another, so that a changed size is not refused as a mere overlap."""
    offset = 0
    for tensor in header.tensors:
        block, size = gguf.GGML_QUANT_SIZES.get(tensor[2], (1, 0))
        tensor[3] = offset
        offset += -(-(math.prod(tensor[1]) // block * size) // 64) * 64


def _any_value(random, kind, depth=0):
    if kind == STRING:
        return random.choice(random.choice((TEXTS, WORDS)))
    if kind == ARRAY:
        inner, count = random.choice((5, 5, FLOAT32, BOOL, STRING, ARRAY if depth < 3 else 0)), random.randrange(7)
        return [inner, [_any_value(random, inner, depth + 1) for _ in range(count)]]
    if kind == BOOL:
        return random.randrange(2)
    return random.choice(FLOATS if kind in (FLOAT32, FLOAT64) else INTEGERS)


def _any_kind(random):
    return random.choice((UINT32, UINT32, UINT32, FLOAT32, FLOAT32, BOOL, STRING, ARRAY, INT64, random.randrange(13)))


def _prefix(header):
    return next((value for name, kind, value in header.keys if (name, kind) == (b"general.architecture", STRING)), b"")


def change_value(header, random):
    key = random.choice(header.keys)
    if key[1] == ARRAY and key[2][1] and random.random() < 0.8:
        inner, items = key[2]
        at = random.randrange(len(items))
        new = [[], [items[at]] * 2, [_any_value(random, inner)], [random.choice(items)]]
        items[at : random.choice((at + 1, at + 1, at + 1, None))] = random.choice(new)
    elif key[1] == UINT32 and random.random() < 0.4:
        key[2] = random.choice((key[2] + 1, key[2] - 1, key[2] * 2, key[2] // 2))
    else:
        key[2] = _any_value(random, key[1])


def change_type(header, random):
    key = random.choice(header.keys)
    if random.random() < 0.3:  # a value for each layer
        key[1:] = (
            ARRAY,
            [key[1], [key[2]] * random.randrange(1, 5) + [_any_value(random, key[1])] * random.randrange(2)],
        )
    else:
        key[1:] = (kind := _any_kind(random)), _any_value(random, kind)


def add_key(header, random):
    name, kind = random.choice(KEYS), _any_kind(random)
    name = (
        name if name.startswith((b"general.", b"tokenizer.", b"split.", b"adapter.")) else _prefix(header) + b"." + name
    )
    header.keys = [key for key in header.keys if key[0] != name] + [[name, kind, _any_value(random, kind)]]


def drop_or_repeat(header, random):
    entries = random.choice((header.keys, header.tensors))
    at = random.randrange(len(entries))
    entries[at : at + 1] = [entries[at]] * random.choice((0, 0, 0, 0, 2))


def resize(header, random):
    """One size everywhere, which often gives a model that is consistent and odd."""
    counts = [value for _, kind, value in header.keys if kind == UINT32]
    old = random.choice(random.choice((counts, random.choice(header.tensors)[1])))
    new, share = random.choice(INTEGERS[:24]), random.choice((1, 1, 0.7))
    for key in header.keys:
        key[2] = new if key[1:] == [UINT32, old] and random.random() < share else key[2]
    multiples = random.choice(((1,), (1, 2, 4)))
    for tensor in header.tensors:
        tensor[1] = [next((new * each for each in multiples if size == old * each), size) for size in tensor[1]]
    lay_out(header)


def change_tensors(header, random):
    """One tensor, or the same one in each layer."""
    first = random.choice(header.tensors)
    ending, sizes, kind = first[0].split(b".", 2)[-1], list(first[1]), first[2]
    if (choice := random.randrange(4)) == 0:
        kind = random.randrange(45)
    elif choice == 1:
        sizes.insert(random.randrange(len(sizes) + 1), random.choice((0, 1, 1, 2)))
    else:
        at = random.randrange(len(sizes))
        sizes[at : at + 1] = [random.choice(INTEGERS)] * random.choice((0, 1, 1, 1))
    for tensor in [each for each in header.tensors if each[0].endswith(ending)] if random.randrange(2) else [first]:
        tensor[1:3] = sizes, kind
    lay_out(header)


def add_tensor(header, random):
    name, sizes, kind, _ = random.choice(header.tensors)
    if random.randrange(2):
        name, sizes = name.replace(b".weight", b".bias"), sizes[1:] or sizes
    else:
        name = random.choice((b"", b"blk.0.", b"blk.1.")) + random.choice(PARTS).removesuffix(b".weight") + b".weight"
    header.tensors.append([name, sizes, kind, 0])
    lay_out(header)


def move_tensor(header, random):
    random.choice(header.tensors)[3] = random.choice((random.choice(INTEGERS), random.choice(header.tensors)[3]))


CHANGES = {change_value: 8, change_type: 3, add_key: 8, drop_or_repeat: 3, resize: 4, change_tensors: 4, add_tensor: 2}
CHANGES[move_tensor] = 1


def mutate(data, random):
    """Raises ValueError if `data` has no structure to change."""
    header, _ = parse(data)
    for change in random.choices(list(CHANGES), list(CHANGES.values()), k=random.choice((1, 1, 1, 2, 3))):
        try:
            change(header, random)
        except IndexError:
            raise ValueError("nothing to change") from None
    return pack(header, ">" if random.random() < 0.01 else "<")

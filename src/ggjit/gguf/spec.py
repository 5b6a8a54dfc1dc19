"""The constants of the GGUF format, and the limits within which we read and write it."""

from dataclasses import dataclass

MAGIC = b"GGUF"
VERSIONS = (2, 3)
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32

# Each limit is many times what published files need, and keeps a damaged count from costing time or memory.
# Counts are of all of a model's shards together.
MAX_KEYS = 1 << 15
MAX_TENSORS = 1 << 15
MAX_SHARDS = 1 << 12
MAX_ELEMENTS = 1 << 22  # in all of a file's arrays together; a large vocabulary with its merges has about 1.3 million
MAX_NESTED = 1 << 14  # arrays within others
MAX_NAME_BYTES = (1 << 16) - 1
MAX_NAMES_BYTES = 1 << 22
MAX_STRING_BYTES = 1 << 26  # some files embed a whole tokenizer.json
MAX_HEADER_BYTES = 100 << 20
MAX_NESTING = 8
MAX_AXES = 6
MAX_ALIGNMENT = 1 << 24


@dataclass(frozen=True)
class TensorType:
    """How much room a ggml type takes. A file is listed and checked with this alone, even if we cannot decode it."""

    name: str
    block: int  # elements
    size: int  # bytes a block
    words: tuple[tuple[int, int], ...] | None = None  # (offset, bytes) of each field that has a byte order, if known


def _scalar(name: str, size: int) -> TensorType:
    return TensorType(name, 1, size, ((0, size),))


# The formats with a codebook lack `words`, since no tool defines their big-endian form.
TENSOR_TYPES = {
    0: _scalar("f32", 4),
    1: _scalar("f16", 2),
    2: TensorType("q4_0", 32, 18, ((0, 2),)),
    3: TensorType("q4_1", 32, 20, ((0, 2), (2, 2))),
    6: TensorType("q5_0", 32, 22, ((0, 2), (2, 4))),
    7: TensorType("q5_1", 32, 24, ((0, 2), (2, 2), (4, 4))),
    8: TensorType("q8_0", 32, 34, ((0, 2),)),
    9: TensorType("q8_1", 32, 36, ((0, 2), (2, 2))),
    10: TensorType("q2_k", 256, 84, ((80, 2), (82, 2))),
    11: TensorType("q3_k", 256, 110, ((108, 2),)),
    12: TensorType("q4_k", 256, 144, ((0, 2), (2, 2))),
    13: TensorType("q5_k", 256, 176, ((0, 2), (2, 2))),
    14: TensorType("q6_k", 256, 210, ((208, 2),)),
    15: TensorType("q8_k", 256, 292, ((0, 4), *((at, 2) for at in range(260, 292, 2)))),
    16: TensorType("iq2_xxs", 256, 66),
    17: TensorType("iq2_xs", 256, 74),
    18: TensorType("iq3_xxs", 256, 98),
    19: TensorType("iq1_s", 256, 50),
    20: TensorType("iq4_nl", 32, 18, ((0, 2),)),
    21: TensorType("iq3_s", 256, 110),
    22: TensorType("iq2_s", 256, 82),
    23: TensorType("iq4_xs", 256, 136, ((0, 2), (2, 2))),
    24: _scalar("i8", 1),
    25: _scalar("i16", 2),
    26: _scalar("i32", 4),
    27: _scalar("i64", 8),
    28: _scalar("f64", 8),
    29: TensorType("iq1_m", 256, 56),
    30: _scalar("bf16", 2),
    34: TensorType("tq1_0", 256, 54, ((52, 2),)),
    35: TensorType("tq2_0", 256, 66, ((64, 2),)),
    39: TensorType("mxfp4", 32, 17, ()),
    40: TensorType("nvfp4", 64, 36, ()),
    41: TensorType("q1_0", 128, 18, ((0, 2),)),
    42: TensorType("q2_0", 64, 18, ((0, 2),)),
    43: _scalar("f8_e4m3", 1),
}
PAIRED_MXFP4 = 4  # a number that ggml retired before GGUF, and that Ollama gave to MXFP4 in checkpoints' order
TYPE_IDS = {kind.name: number for number, kind in TENSOR_TYPES.items()}


def is_alignment(value: object) -> bool:
    """The specification asks for a multiple of 8 and ggml for a power of two; either will do."""
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value <= MAX_ALIGNMENT:
        return False
    return value % 8 == 0 or value & (value - 1) == 0


def padding(position: int, alignment: int) -> int:
    """The bytes from `position` up to the next multiple of `alignment`."""
    return -position % alignment

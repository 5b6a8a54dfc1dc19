"""Table lookups: `lang.lookup` as a byte shuffle, and gathers from a `lang.table`."""

from collections.abc import Sequence

from ggjit.backends.cpu.target import Target
from ggjit.backends.cpu.text import Function, lanes_of, vector_of

MARGIN = 3  # words on either side of a table, which a load of four may reach into
X86 = {4: "llvm.x86.ssse3.pshuf.b.128", 8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}


def render_lookup(f: Function, target: Target, positions: str, entries: tuple[int, ...]) -> str:
    lanes = lanes_of(positions)
    octets = vector_of("i8", 4 * lanes)
    table = ", ".join(f"i8 {entry}" for entry in entries * (lanes // 4))  # each 16 bytes look in their own copy
    function = "llvm.aarch64.neon.tbl1.v16i8" if target.is_arm else X86[lanes]
    found = f.call(octets, function, f"{octets} <{table}>", f.convert("bitcast", positions, octets))
    return f.value(f"bitcast {octets} {found} to {vector_of('i32', lanes)}")


def define_table(f: Function, name: str, words: Sequence[int]) -> str:
    """Defines a constant table, and returns the address of its first word."""
    padded = [f"i32 {word}" for word in (*[0] * MARGIN, *words, *[0] * MARGIN)]
    f.declarations.add(f"{name} = private constant [{len(padded)} x i32] [{', '.join(padded)}]")
    return f.value(f"getelementptr i32, ptr {name}, i64 {MARGIN}")


def render_words(f: Function, addresses: Sequence[str]) -> str:
    """A table's words as a vector. Each is blended in from memory, by a load placed to have it in the right lane.

    That is one operation a word. An insertion is two, and AVX2's gather about five on AMD's processors and on Intel's
    with patched microcode. Being volatile keeps the loads from being narrowed to insertions.
    """
    words, parts = "<4 x i32>", list[str]()
    for number, address in enumerate(addresses):
        start = f.value(f"getelementptr i32, ptr {address}, i64 -{(lane := number % 4)}")
        four = f"{words} {f.value(f'load volatile {words}, ptr {start}, align 4')}"
        picks = [at + 4 * (at == lane) for at in range(4)]
        parts.append(f"{words} {f.shuffle(parts.pop(), picks, four)}" if lane else four)
    return f.concatenate("i32", parts)

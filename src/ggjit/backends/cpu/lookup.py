"""`lang.lookup` as a byte shuffle."""

from ggjit.backends.cpu.target import Target
from ggjit.backends.cpu.text import Function, vector_of

X86 = {4: "llvm.x86.ssse3.pshuf.b.128", 8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}


def render_lookup(f: Function, target: Target, positions: str, entries: tuple[int, ...]) -> str:
    octets = vector_of("i8", 4 * target.lanes)
    table = ", ".join(f"i8 {entry}" for entry in entries * (target.lanes // 4))  # each 16 bytes look in their own copy
    function = "llvm.aarch64.neon.tbl1.v16i8" if target.is_arm else X86[target.lanes]
    found = f.call(octets, function, f"{octets} <{table}>", f.convert("bitcast", positions, octets))
    return f.value(f"bitcast {octets} {found} to {vector_of('i32', target.lanes)}")

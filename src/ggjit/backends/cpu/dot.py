"""`lang.dot` in each family of int8 instructions."""

from functools import reduce

from ggjit.backends.cpu.target import Target
from ggjit.backends.cpu.text import Function, vector_of


def render_dot(f: Function, target: Target, operands: list[str], lowest: int, highest: int) -> str:
    lanes, count = target.lanes, len(operands) // 2
    octets, words = vector_of("i8", 4 * lanes), vector_of("i32", lanes)
    as_octets = [f.convert("bitcast", operand, octets) for operand in operands]
    pairs = list(zip(as_octets[:count], as_octets[count:], strict=True))
    if lowest < 0 and target.is_x86:
        pairs = [_move_sign(f, target, octets, *pair) for pair in pairs]
    if target.dot in ("avx2", "ssse3"):
        return _through_pairs(f, target, pairs, max(-lowest, highest))
    function = "llvm.aarch64.neon.sdot.v4i32.v16i8" if target.is_arm else f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    return reduce(lambda total, pair: f.call(words, function, f"{words} {total}", *pair), pairs, "zeroinitializer")


def _move_sign(f: Function, target: Target, octets: str, code: str, other: str) -> tuple[str, str]:
    """x86 multiplies unsigned bytes by signed ones, so the code's sign goes over to the other factor."""
    magnitude = f.call(octets, f"llvm.abs.v{4 * target.lanes}i8", code, "i1 0")
    if target.lanes == 16:  # AVX-512 has no psignb
        negative = f.value(f"icmp slt {code}, zeroinitializer")
        negated = f.value(f"mul {other}, splat (i8 -1)")
        signed = f.value(f"select <64 x i1> {negative}, {octets} {negated}, {other}")
    else:
        signed = f.call(
            octets, "llvm.x86.avx2.psign.b" if target.lanes == 8 else "llvm.x86.ssse3.psign.b.128", other, code
        )
    return f"{octets} {magnitude}", f"{octets} {signed}"


def _through_pairs(f: Function, target: Target, pairs: list[tuple[str, str]], magnitude: int) -> str:
    """pmaddubsw sums two products into 16 bits. As many of those as cannot overflow are added, then widened."""
    shorts, words = vector_of("i16", 2 * target.lanes), vector_of("i32", target.lanes)
    multiply, widen = (
        ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")
        if target.lanes == 8
        else ("llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd")
    )

    def add(type: str, values: list[str]) -> str:
        return reduce(lambda a, b: f.value(f"add {type} {a}, {b}"), values)

    capacity = 32767 // (2 * magnitude * 127)
    products = [f.call(shorts, multiply, *pair) for pair in pairs]
    sums = [add(shorts, products[first : first + capacity]) for first in range(0, len(products), capacity)]
    return add(words, [f.call(words, widen, f"{shorts} {each}", f"{shorts} splat (i16 1)") for each in sums])

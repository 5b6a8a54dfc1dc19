"""The int8 dot product, `lang.dot`, for each instruction set (pmaddubsw, vpdpbusd, sdot, smmla)."""

from functools import reduce

from llvmlite.binding import llvm_version_info

from ggjit.backends.cpu.target import Target
from ggjit.backends.cpu.text import Function, lanes_of, type_of, vector_of

X86_PAIRS = {  # pmaddubsw and pmaddwd
    4: ("llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd"),
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
}
MULTIPLY_HIGH = {4: "llvm.x86.sse2.pmulhu.w", 8: "llvm.x86.avx2.pmulhu.w", 16: "llvm.x86.avx512.pmulhu.w.512"}


def render_dot(f: Function, target: Target, operands: list[str], lowest: int, highest: int) -> str:
    lanes, words, (start, pairs) = lanes_of(operands[0]), type_of(operands[0]), _start_and_pairs(f, operands)
    if lowest < 0 and target.is_x86:
        pairs = [_move_sign(f, *pair) for pair in pairs]
    first = start[0].split()[-1] if start else "zeroinitializer"
    if target.dot in ("avx2", "ssse3"):  # as many sums of two products as cannot overflow 16 bits are widened together
        capacity, ones = 32767 // (2 * max(-lowest, highest) * 127), f"{words} splat (i32 1)"
        sums = [_pmaddubsw(f, [], pairs[at : at + capacity]) for at in range(0, len(pairs), capacity)]
        return _add(f, words, [first, *(render_widen(f, f"{words} {each}", ones) for each in sums)])
    if target.dot == "neon":
        return _add(f, words, [first, _dot_neon(f, pairs, max(-lowest, highest))])
    if target.is_x86 and llvm_version_info < (22,):  # as on Intel Macs; its vpdpbusd takes the bytes as words
        pairs = [(f.convert("bitcast", one, words), f.convert("bitcast", other, words)) for one, other in pairs]
    function = "llvm.aarch64.neon.sdot.v4i32.v16i8" if target.is_arm else f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    return reduce(lambda total, pair: f.call(words, function, f"{words} {total}", *pair), pairs, first)


def render_dot_short(f: Function, operands: list[str]) -> str:
    return _pmaddubsw(f, *_start_and_pairs(f, operands))


def _start_and_pairs(f: Function, operands: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """`operands` are perhaps a start, then n vectors of weights' codes, and n of int8 activations."""
    count, started = divmod(len(operands), 2)
    octets = [f.convert("bitcast", each, vector_of("i8", 4 * lanes_of(each))) for each in operands[started:]]
    return operands[:started], list(zip(octets[:count], octets[count:], strict=True))


def _pmaddubsw(f: Function, start: list[str], pairs: list[tuple[str, str]]) -> str:
    lanes = lanes_of(pairs[0][0]) // 4
    shorts = vector_of("i16", 2 * lanes)
    sums = [f.value(f"bitcast {each} to {shorts}") for each in start]
    sums += [f.call(shorts, X86_PAIRS[lanes][0], *pair) for pair in pairs]
    return f.value(f"bitcast {shorts} {_add(f, shorts, sums)} to {vector_of('i32', lanes)}")


def render_widen(f: Function, sums: str, factor: str) -> str:
    lanes, shorts = lanes_of(sums), vector_of("i16", 2 * lanes_of(sums))
    twice = f.shuffle(f.convert("bitcast", factor, shorts), [lane & ~1 for lane in range(2 * lanes)])
    return f.call(type_of(sums), X86_PAIRS[lanes][1], f.convert("bitcast", sums, shorts), f"{shorts} {twice}")


def render_dot_pair(f: Function, operands: list[str]) -> str:
    """smmla multiplies 8 bytes of two tokens by 8 bytes of two rows, so the four rows of a register take two."""
    words, count = "<4 x i32>", len(operands) // 3 * 2
    codes, pairs = operands[:count], operands[count:]
    totals = []
    for rows in ((0, 4, 1, 5), (2, 6, 3, 7)):
        total = f"{words} zeroinitializer"
        for first, second, pair in zip(codes[::2], codes[1::2], pairs, strict=True):
            factors = [
                f.convert("bitcast", each, "<16 x i8>") for each in (pair, f"{words} {f.shuffle(first, rows, second)}")
            ]
            total = f"{words} {f.call(words, 'llvm.aarch64.neon.smmla.v4i32.v16i8', total, *factors)}"
        totals.append(total)
    return f.shuffle(totals[0], (0, 1, 4, 5, 2, 3, 6, 7), totals[1])


def render_halves(f: Function, word: str, factor: str, high: bool) -> str:
    shorts = vector_of("i16", 2 * lanes_of(word))
    a, b = (f.convert("bitcast", each, shorts) for each in (word, factor))
    product = f.call(shorts, MULTIPLY_HIGH[lanes_of(word)], a, b) if high else f.value(f"mul {a}, {b.split()[-1]}")
    return f.value(f"bitcast {shorts} {product} to {type_of(word)}")


def _move_sign(f: Function, code: str, other: str) -> tuple[str, str]:
    """x86 multiplies unsigned bytes by signed ones, so the code's sign goes over to the other factor."""
    octets, size = type_of(code), lanes_of(code)
    magnitude = f.call(octets, f"llvm.abs.v{size}i8", code, "i1 0")
    if size == 64:  # AVX-512 has no psignb
        negative = f.value(f"icmp slt {code}, zeroinitializer")
        negated = f.value(f"mul {other}, splat (i8 -1)")
        signed = f.value(f"select <64 x i1> {negative}, {octets} {negated}, {other}")
    else:
        signed = f.call(octets, "llvm.x86.avx2.psign.b" if size == 32 else "llvm.x86.ssse3.psign.b.128", other, code)
    return f"{octets} {magnitude}", f"{octets} {signed}"


def _dot_neon(f: Function, pairs: list[tuple[str, str]], magnitude: int) -> str:
    """NEON without sdot: smlal adds products in 16 bits, two lanes at a time, while they cannot overflow."""
    shorts, words, capacity = "<8 x i16>", "<4 x i32>", 32767 // (magnitude * 127)
    halves = []
    for half in (range(8), range(8, 16)):
        factors = [[f"<8 x i8> {f.shuffle(each, half)}" for each in pair] for pair in pairs]
        products = [f.call(shorts, "llvm.aarch64.neon.smull.v8i16", *pair) for pair in factors]
        sums = [_add(f, shorts, products[first : first + capacity]) for first in range(0, len(products), capacity)]
        widened = [f.call(words, "llvm.aarch64.neon.saddlp.v4i32.v8i16", f"{shorts} {each}") for each in sums]
        halves.append(f"{words} {_add(f, words, widened)}")
    return f.call(words, "llvm.aarch64.neon.addp.v4i32", *halves)


def _add(f: Function, type: str, values: list[str]) -> str:
    return reduce(lambda a, b: f.value(f"add {type} {a}, {b}"), values)

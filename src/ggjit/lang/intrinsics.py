"""Operations that some devices have an instruction for, each with a fallback in ordinary nodes for the others."""

from collections.abc import Callable, Sequence

from ggjit.lang.builder import current
from ggjit.lang.control import barrier, thread, when, workgroup
from ggjit.lang.ir import F32, I32, U32, Op
from ggjit.lang.memory import array
from ggjit.lang.values import Value, const, lanewise, minimum, ramp, select, shuffle

Combine = Callable[[Value, Value], Value]


def has(feature: str) -> bool:
    return feature in current().caps.features


def byte(word: Value, position: Value | int, signed: bool = False) -> Value:
    """One byte of a u32, as an i32."""
    if signed:
        return (word << 24 - 8 * position).bitcast(I32) >> 24
    return (word >> 8 * position & 0xFF).bitcast(I32)


def dot(
    codes: Sequence[Value], others: Sequence[Value], lowest: int, highest: int, start: Value | None = None
) -> Value:
    """In each lane, the i32 sum of the products of the bytes of `codes` with those of `others` (all u32).

    The bytes of `codes` lie in lowest..highest, and are signed if `lowest` is negative; those of `others` lie in
    -127..127. The range tells a backend how many products a 16-bit sum can hold. Only a CPU takes a `start`.
    """
    if has(Op.DOT):
        return lanewise(Op.DOT, I32, (*([] if start is None else [start]), *codes, *others), (lowest, highest))
    products = [byte(a, i, lowest < 0) * byte(b, i, True) for a, b in zip(codes, others, strict=True) for i in range(4)]
    return sum(products[1:], products[0] if start is None else products[0] + start)


def dot_short(codes: Sequence[Value], others: Sequence[Value], start: Value | None = None) -> Value:
    """`dot` of unsigned codes, with the products of each word's low and high two bytes summed apart, in 16 bits.

    Those sums may wrap, but two products must fit. This is x86's pmaddubsw, and it has no fallback.
    """
    return lanewise(Op.DOT_SHORT, I32, (*([] if start is None else [start]), *codes, *others))


def widen(sums: Value, factor: Value) -> Value:
    """The sum of the two signed halves of `dot_short`'s result, times a factor of 16 bits, which costs nothing."""
    return lanewise(Op.WIDEN, I32, (sums, factor))


def times_halves(word: Value, factor: Value | int, high: bool = False) -> Value:
    """Multiplies each 16 bits of a u32 by a factor of 16 bits, and keeps the low or the high half of each product."""
    factor = const(factor, U32) if isinstance(factor, int) else factor
    if has(Op.HALVES) and word.lanes == current().caps.lanes:
        return lanewise(Op.HALVES, U32, (word, factor * 0x00010001), high)
    first, second = (word & 0xFFFF) * factor, (word >> 16) * factor
    return first >> 16 | second & 0xFFFF0000 if high else first & 0xFFFF | second << 16


def dot_pair(codes: Sequence[Value], pairs: Sequence[Value], lowest: int, highest: int) -> tuple[Value, Value]:
    """`dot` of an even number of words of codes with each of two tokens, which are the same in every lane.

    Each of `pairs` is a u32x4 that goes with two words of codes: two words of the first token, then two of the second.
    """
    lanes = current().caps.lanes
    if has(Op.DOT_PAIR) and all(word.lanes == lanes for word in codes):
        both = Value(current().pure(Op.DOT_PAIR, I32.vector(2 * lanes), tuple(word.node for word in (*codes, *pairs))))
        return shuffle(both, range(lanes)), shuffle(both, range(lanes, 2 * lanes))
    first, second = (dot(codes, [pair[at + i] for pair in pairs for i in (0, 1)], lowest, highest) for at in (0, 2))
    return first, second


def lookup(entries: Sequence[int], positions: Value) -> Value:
    """A byte shuffle (pshufb): replaces each byte of a u32 by that entry of a table of 8 or 16 bytes."""
    if has(Op.LOOKUP) and positions.lanes == current().caps.lanes:
        return lanewise(Op.LOOKUP, U32, (positions,), (*entries, *entries)[:16])
    choices = [const((entry & 0xFF) * 0x01010101, U32) for entry in entries]
    for bit in range(len(entries).bit_length() - 1):  # each bit of a position halves the choices, in all four bytes
        mask = (positions >> bit & 0x01010101) * 0xFF
        choices = [a ^ (a ^ b) & mask for a, b in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


def from_half(bits: Value) -> Value:
    """Converts the f16 in the low 16 bits of a u32 to f32. The high bits must be zero."""
    if has(Op.FROM_HALF):
        return lanewise(Op.FROM_HALF, F32, (bits,))
    magnitude = bits & 0x7FFF
    rebiased = (magnitude << 13) + select(magnitude >= 0x7C00, const(224 << 23, U32), 112 << 23)
    subnormal = (magnitude.bitcast(I32).cast(F32) * 2.0**-24).bitcast(U32)
    return (select(magnitude < 0x400, subnormal, rebiased) | (bits & 0x8000) << 16).bitcast(F32)


def to_half(x: Value) -> Value:
    """The bits of the nearest f16, ties to even, in a u32."""
    if has(Op.TO_HALF):
        return lanewise(Op.TO_HALF, U32, (x,))
    bits = x.bitcast(U32)
    magnitude = bits & 0x7FFFFFFF
    normal = minimum(magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1) >> 13, 0x7C00)
    # Adding 0.5 leaves a number below 2^-14 in the low bits of the mantissa, rounded to a multiple of 2^-24.
    subnormal = (magnitude.bitcast(F32) + 0.5).bitcast(U32) - 0x3F000000
    half = select(magnitude > 0x7F800000, 0x7E00, select(magnitude < 113 << 23, subnormal, normal))
    return half | bits >> 16 & 0x8000


def across_lanes(value: Value, combine: Combine, count: int = 1) -> Value:
    """Horizontal reduction: combines a vector's lanes, whose number is a power of two, into a scalar.

    With a `count`, that many vectors lie end to end. Each gets a lane of the result, with the bits it would have alone.
    """
    while value.lanes > count:
        half = value.lanes // count // 2
        lower = [i // half * 2 * half + i % half for i in range(value.lanes // 2)]
        value = combine(shuffle(value, lower), shuffle(value, [i + half for i in lower]))
    return value


def across_threads(value: Value, combine: Combine, group: int | None = None) -> Value:
    """All-reduce: combines a value over each `group` adjacent threads (all by default), and each gets the result.

    The whole workgroup must reach this call together. `group` is a power of two.
    """
    group = group or workgroup()
    near = min(group, current().caps.subgroup)
    for step in range(near.bit_length() - 1):
        value = combine(value, Value(current().emit(Op.EXCHANGE, value.type, (value.node,), 1 << step)))
    # What a subgroup cannot reach goes through shared memory, up to eight partial results in each round.
    while near < group:
        parts, me = min(group // near, 8), thread()
        partial, lanes = array(value.type.scalar, workgroup() // near * value.lanes, "shared"), value.lanes
        barrier()  # in a loop, the previous iteration's reads must have finished
        with when((me % near).eq(0)):
            partial[me // near * lanes] = value
        barrier()
        first = me // (near * parts) * parts
        value = partial[ramp(first * lanes, lanes)]
        for part in range(1, parts):
            value = combine(value, partial[ramp((first + part) * lanes, lanes)])
        near *= parts
    return value

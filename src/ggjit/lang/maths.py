"""Elementary functions of f32, as polynomials: they vectorize, need no C library, and agree on every device."""

import math
from collections.abc import Sequence

from ggjit.lang.control import Var, when
from ggjit.lang.ir import F32, I32, U32, U64
from ggjit.lang.values import Value, any_lane, clamp, const, fma, maximum, minimum, opaque, select, unary

# Constants split into parts with short mantissas, so that multiples of the leading parts are exact.
LN2 = (0.693359375, math.log(2) - 0.693359375)
HALF_PI = (1.5, 0.0703125, 2.0**-11, math.pi / 2 - 1.57080078125)
# A least-squares fit of erfc(x) * exp(x²) / t in t = 1 / (1 + x / 2), for x from 0 to where erfc vanishes in f32.
ERFC = (
    *(0.282077062, 0.282563283, 0.24154573, 0.209658242, -0.0451030942),
    *(0.307890775, -0.515947246, 0.299767558, -0.0624524945),
)
# The binary digits of 1 / 2π, from 32 places before the point to as far as the largest f32 needs.
INV_2PI = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)


def sqrt(x: Value) -> Value:
    return unary("sqrt", x)


def rint(x: Value) -> Value:
    """The nearest whole number, ties to even."""
    return unary("rint", x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return select(nearest > x, nearest - 1.0, nearest)


def copysign(magnitude: Value, x: Value) -> Value:
    """`magnitude`, which is not negative, with the sign of `x`."""
    bits = U32 if x.type.bits == 32 else U64
    return (magnitude.bitcast(bits) | x.bitcast(bits) & 1 << bits.bits - 1).bitcast(x.type)


def is_nan(x: Value) -> Value:
    """Tests the bits, because GPU compilers assume that a float equals itself."""
    bits, infinity = (U32, 0x7F800000) if x.type.bits == 32 else (U64, 0x7FF << 52)
    return (opaque(x) if bits == U32 else x).bitcast(bits) & (1 << bits.bits - 1) - 1 > infinity


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """`coefficients` run from the constant term upwards."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def exp(x: Value) -> Value:
    """Within 3e-7 relative error. Results below 2^-125 are 0, since subnormal arithmetic is slow on some CPUs."""
    x = clamp(x, -87.5, 89.0)
    power = rint(x * (1 / math.log(2)))
    rest = fma(power, -LN2[1], opaque(fma(power, -LN2[0], x)))
    # 2 * e^rest * 2^(power - 1), so that the second factor's exponent fits at both ends of the range.
    doubled = polynomial(rest, [2 / math.factorial(n) for n in range(7)])
    return doubled * (power.cast(I32) + 126 << 23).bitcast(F32)


def expm1(x: Value) -> Value:
    """e^x - 1, within 1e-6 relative error however small it is."""
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return select(abs(x) < 0.5, series, exp(x) - 1.0)


def _log_ratio(s: Value) -> Value:
    """log((1 + s) / (1 - s)), for s within 0.18 of zero."""
    return s * polynomial(s * s, [2 / n for n in range(1, 10, 2)])


def log(x: Value) -> Value:
    """Within 4e-7 relative error. Zero gives minus infinity, and a negative number NaN."""
    raw = opaque(x).bitcast(I32)
    subnormal = raw < 1 << 23  # its bits, read as an integer, are the number times 2^149
    bits = select(subnormal, raw.cast(F32), x).bitcast(I32)
    power = bits - 0x3F3504F3 >> 23  # leaves a mantissa from sqrt(1/2) to sqrt(2)
    mantissa = (bits - (power << 23)).bitcast(F32)
    exponent = (power - select(subnormal, const(149, I32), 0)).cast(F32)
    finite = fma(exponent, LN2[0], fma(exponent, LN2[1], _log_ratio((mantissa - 1.0) / (mantissa + 1.0))))
    # Chosen as integers, because WGSL has no constant for an infinity.
    result = select(raw < 0, 0x7FC00000, select(raw >= 0x7F800000, raw, finite.bitcast(I32)))
    return opaque(select((raw & 0x7FFFFFFF).eq(0), -1 << 23, result)).bitcast(F32)


def log1p(x: Value) -> Value:
    """log(1 + x), within 1e-6 relative error however small it is."""
    return select(abs(x) < 0.29, _log_ratio(x / (x + 2.0)), log(x + 1.0))


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def tanh(x: Value) -> Value:
    """Within 1e-6 relative error however small it is."""
    grown = expm1(minimum(20.0, abs(x) * 2.0))
    return copysign(grown / (grown + 2.0), x)


def softplus(x: Value) -> Value:
    """log(1 + e^x), within 1e-6 relative error."""
    small = exp(-abs(x))
    s = small / (small + 2.0)  # at most 1/3, and 1 + small is (1 + s) / (1 - s)
    return fma(s, polynomial(s * s, [2 / n for n in range(1, 15, 2)]), maximum(0.0, x))


def erfc(x: Value) -> Value:
    """1 - erf(x), within (1 + x²) * 5e-7 relative error."""
    t = 1.0 / fma(abs(x), 0.5, 1.0)
    tail = exp(-(x * x)) * t * polynomial(t, ERFC)
    return select(x < 0.0, 2.0 - tail, tail)


def sin_cos(x: Value) -> tuple[Value, Value]:
    """Both within 1e-6 for angles up to a million, the rotary angle of a millionth token."""
    turns = rint(x * (2 / math.pi))
    for part in HALF_PI:
        x = opaque(fma(turns, -part, x))
    square = x * x
    sine = x * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    quadrant = turns.cast(I32)
    odd = (quadrant & 1).eq(1)
    sine, cosine = select(odd, cosine, sine), select(odd, sine, cosine)
    return select((quadrant & 2).eq(2), -sine, sine), select((quadrant + 1 & 2).eq(2), -cosine, cosine)


def small_angle(x: Value) -> Value:
    """Reduces any angle modulo 2π, within 4e-7, to the range that `sin_cos` takes. An infinity gives NaN."""
    angle, large = Var(x), abs(x) > 65536.0
    with when(any_lane(large)):
        bits = x.bitcast(U32)
        mantissa, exponent = bits & 0x7FFFFF | 0x800000, bits >> 23 & 0xFF
        # Digits of 1 / 2π before these 64 only add whole turns, and those after them are too small to matter.
        start = exponent - (150 - 32)
        words = [const(word, U32) for word in INV_2PI[:3]]
        for skipped in range(1, len(INV_2PI) - 2):
            words = [select(start >= 32 * skipped, INV_2PI[skipped + i], word) for i, word in enumerate(words)]
        high, low = (words[i] << (start & 31) | words[i + 1] >> 1 >> 31 - (start & 31) for i in range(2))
        carry = mantissa.bitcast(I32).cast(F32) * (low >> 8).bitcast(I32).cast(F32) * 2.0**-24
        fraction = (mantissa * high + carry.cast(I32).bitcast(U32)).bitcast(I32)  # of a turn, times 2^32
        reduced = (fraction.cast(F32) * (2 * math.pi / 2**32)).bitcast(U32) ^ bits & 0x80000000
        angle.value = select(large, select(exponent.eq(0xFF), 0x7FC00000, reduced).bitcast(F32), x)
    return angle.value

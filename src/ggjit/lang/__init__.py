"""The kernel language. A kernel is a Python function that builds IR through operators and `with` blocks."""

# ruff: noqa: F401
# mypy: implicit-reexport
from ggjit.lang.control import (
    Var,
    barrier,
    build,
    capabilities,
    choose,
    in_order,
    loop,
    otherwise,
    param,
    rolled,
    strips,
    tasks,
    thread,
    when,
    with_lanes,
    without_cooperation,
    workgroup,
)
from ggjit.lang.intrinsics import (
    Combine,
    across_lanes,
    across_threads,
    byte,
    dot,
    dot_pair,
    dot_short,
    from_half,
    has,
    lookup,
    times_halves,
    to_half,
    widen,
)
from ggjit.lang.ir import BOOL, F32, F64, I32, I64, U32, U64, Capabilities, Kernel, Type
from ggjit.lang.maths import (
    copysign,
    erfc,
    exp,
    expm1,
    floor,
    is_nan,
    log,
    log1p,
    polynomial,
    rint,
    sigmoid,
    sin_cos,
    small_angle,
    softplus,
    sqrt,
    tanh,
)
from ggjit.lang.matrices import WARP, load_tiles, multiply_tiles, tile_place
from ggjit.lang.memory import Array, Buffer, argument, array, report_bad_index, report_overflow, table
from ggjit.lang.values import (
    Index,
    Value,
    any_lane,
    ceil_div,
    clamp,
    const,
    fma,
    index,
    maximum,
    minimum,
    opaque,
    pack,
    ramp,
    saturate,
    select,
    shuffle,
    splat,
    spread,
)

"""Matrix multiplication (`mul_mat`, `mul_mat_id`, `out_prod`, `@`), and the repacking of quantized matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes
from ggjit.backends import Device
from ggjit.dtypes import BlockFormat, DType, Scalar
from ggjit.errors import RangeError, ShapeError
from ggjit.graph import Node, Read, Schedule, Shape, Size, dims, placeholder, realize, trace_program
from ggjit.graph.dims import quotient
from ggjit.graph.evaluate import GRAPH_LOCK
from ggjit.graph.nodes import Race, Tuned
from ggjit.kernels import dispatch
from ggjit.kernels.matmul import activations, backward_cpu, matmul_cpu, matmul_gpu, panels
from ggjit.kernels.matmul.activations import CHUNK, Q8Layout
from ggjit.ops.copies import at_run_time, concatenate, cont, repeat_back
from ggjit.ops.core.checks import check_fixed, check_indices, check_tensors
from ggjit.ops.core.creation import from_bytes, materialize, tensor
from ggjit.ops.core.define import apply, broadcast_shapes, sum_to_shape, with_gradient
from ggjit.ops.core.replay import replayed
from ggjit.ops.core.tensor import Tensor, of_node, with_view
from ggjit.ops.views import transpose

PACKED = Schedule("mul_mat", dispatch.packed_matmul, has_epilogue=True)
DENSE = Schedule("mul_mat", matmul_gpu.dense_portable, has_epilogue=True)
OUTER = Schedule("out_prod", matmul_cpu.outer, has_epilogue=True)
QUANTIZE_GRADIENT = Schedule("quantize_gradient", backward_cpu.quantize)
PACKED_BACK = Schedule("mul_mat_back", backward_cpu.multiply)
COUNT_PAIRS, ROUTE = Schedule("count_pairs", panels.count_pairs), Schedule("route", panels.route)

# The small problems on which a GPU's tuned kernels are compared with the portable ones (see graph/self_test.py).
# They reach every tuned kernel, with sizes that leave partial tiles.
TEST_ROWS, TEST_COLUMNS = 140, 768
TEST_TOKENS = (1, 6, 19, 131)
# The problem on which a GPU's tile sizes are timed (see graph/autotune.py). Smaller weights are not worth a race.
RACE_SIDE, RACE_TOKENS, RACED_WEIGHTS = 4096, 512, 1 << 20


@replayed
def mul_mat(w: Tensor, x: Tensor) -> Tensor:
    """(..., M, K), (..., N, K) -> (..., N, M) in f32: every row of `x` times every row of `w`.

    Of two batch axes, the smaller must divide the larger, and each of its matrices serves a run of the other's (grouped
    heads). With a matrix in a block format, `x` is rounded to int8 in blocks of 32, as in ggml.
    """
    check_tensors("mul_mat", w, axes=2)
    check_tensors("mul_mat", x, axes=1)
    if w.shape[-1] != x.shape[-1]:
        raise ShapeError(f"mul_mat: shapes {w.shape} and {x.shape} differ in their last axes")
    if x.ndim == 1:
        return mul_mat(w, x[None])[..., 0, :]
    return mul_mat_as_stored(w, x, repacked(w) if can_pack(w) and 0 not in x.shape else w)


def mul_mat_id(experts: Tensor, x: Tensor, ids: Tensor) -> Tensor:
    """(E, M, K), (T, R, K), (T, U) -> (T, U, M) in f32: `result[t, u]` is `experts[ids[t, u]]` times `x[t, u % R]`.

    R divides U, and `x` may be (T, K), for R = 1. As in ggml, an id of -1 skips its slot, whose result is zero. Any
    other id outside `range(E)` is an error when the result is read. With a block format `x` is rounded to int8.
    """
    check_tensors("mul_mat_id", experts, x, axes=2)
    check_indices("mul_mat_id", ids)
    rows = x[:, None] if x.ndim == 2 else x
    fit = (experts.ndim, rows.ndim, ids.ndim) == (3, 3, 2) and experts.shape[2] == rows.shape[2]
    if not fit or rows.shape[0] != ids.shape[0] or (ids.shape[1] and quotient(ids.shape[1], rows.shape[1]) is None):
        raise ShapeError(
            "mul_mat_id takes shapes (E, M, K), (T, R, K) and (T, U), where R divides U, "
            f"not {experts.shape}, {x.shape} and {ids.shape}"
        )
    check_fixed("mul_mat_id", experts.shape[0])
    if experts.shape[0] == 0 and ids.size != 0:
        raise RangeError(f"mul_mat_id: every index is out of range for experts of shape {experts.shape}")
    stored = repacked(experts) if can_pack(experts, axes=3) and ids.size != 0 else experts
    return mul_mat_id_as_stored(stored, rows, ids)


def mul_mat_id_as_stored(experts: Tensor, x: Tensor, ids: Tensor) -> Tensor:
    """`mul_mat_id` without checks or repacking."""
    flat = ids.reshape(ids.size)
    counts = apply(COUNT_PAIRS, (experts.shape[0] + 1,), dtypes.I32, [], indices=[flat])
    plan = apply(ROUTE, (ids.size, panels.PLAN_COLUMNS), dtypes.I32, [], indices=[counts, flat])
    return mul_mat_planned(experts, x[:, None] if x.ndim == 2 else x, plan, ids.shape[1])


def mul_mat_planned(experts: Tensor, rows: Tensor, plan: Tensor, slots: Size) -> Tensor:
    """(E, M, K), (T, R, K) -> (T, slots, M), with the matrices that the plan picks."""
    shape = (rows.shape[0], slots, experts.shape[1])

    def of_rows(g: Tensor) -> Tensor:
        each = (*shape[:2], experts.shape[2])
        if dispatch.has_outer_product(experts._ref.node.device.caps):
            by_slot = apply(OUTER, each, dtypes.F32, [(experts, Read.STORED), (g, Read.STORED)], indices=[plan])
        else:
            by_slot = _dense(_transposed_weights(experts, g), g, each, plan)
        return repeat_back(by_slot, rows.shape)

    multiply = _packed if experts._ref.node.layout and experts._ref.is_whole else _dense
    return with_gradient("mul_mat_id", multiply(experts, rows, shape, plan), (experts, None), (rows, of_rows))


def out_prod(a: Tensor, b: Tensor) -> Tensor:
    """(..., K, M), (..., K, N) -> (..., N, M) in f32: the sum over K of the outer products of the rows of `b` and `a`.

    Batch axes are as for `mul_mat`. Nothing is rounded to int8.
    """
    check_tensors("out_prod", a, b, axes=2)
    if a.shape[-2] != b.shape[-2]:
        raise ShapeError(f"out_prod: shapes {a.shape} and {b.shape} differ in their counts of rows")
    return mul_mat_as_stored(transpose(a), transpose(b))


def can_pack(w: Tensor, axes: int = 2) -> bool:
    if not isinstance(w.dtype, BlockFormat) or w.ndim != axes or not all(isinstance(n, int) and n for n in w.shape):
        return False
    return w._ref.view.keeps_blocks(w.dtype.block)


def pack(matrices: Sequence[Tensor]) -> Tensor:
    """Concatenates matrices along their rows (each expert's, if any) in the device's layout for a matmul."""
    first = matrices[0]
    caps, packable = first._ref.node.device.caps, can_pack(first) or can_pack(first, axes=3)
    return concatenate(
        matrices, max(first.ndim - 2, 0), dispatch.weight_layout(caps, first.shape[-1]) if packable else None
    )


def repacked(w: Tensor) -> Tensor:
    """`w` in the device's layout for a matmul.

    A stored matrix changes its layout for good, so it is neither repacked again nor held twice. So does a compiled
    function's argument: a call then repacks the tensor that it is given.
    """
    node = w._ref.node
    with GRAPH_LOCK:
        if node.layout and w._ref.is_whole:
            return w
        copy = pack([w])
        if node.op is not None or not w._ref.is_whole:
            return copy
        if node.traced:
            node.planned_layout = copy._ref.node.layout
        else:
            node.storage = realize(materialize(copy)._ref.node)
        return w


def mul_mat_as_stored(w: Tensor, x: Tensor, stored: Tensor | None = None) -> Tensor:
    """`mul_mat` without checks or repacking. The kernel reads `stored`, a repacked copy of `w`, if that is given.

    Without it, as in a model, a CPU multiplies the gradient by a repacked `w` in int8 too.
    """

    def of_w(g: Tensor) -> Tensor:
        if w.ndim == 2:  # one matmul then sums over the batch too
            rows = dims.product(x.shape[:-1])
            inputs, outputs = (transpose(each.reshape(rows, each.shape[-1])) for each in (x, g))
            is_transposed = w._ref.view.strides[-1] != 1  # then so is its gradient
            return transpose(_matmul(outputs, inputs)) if is_transposed else _matmul(inputs, outputs)
        return sum_over_groups(_matmul(transpose(x), transpose(g)), w.shape)

    def of_x(g: Tensor) -> Tensor:
        node = w._ref.node
        if stored is None and node.layout and w._ref.is_whole and w.ndim == 2 and node.device.caps.lanes > 1:
            return _packed_back(w, g.reshape(-1, w.shape[0])).reshape(x.shape)
        return sum_over_groups(_matmul(_transposed_weights(w, g), g), x.shape)

    return with_gradient("mul_mat", _matmul(w if stored is None else stored, x), (w, of_w), (x, of_x))


def _transposed_weights(w: Tensor, like: Tensor) -> Tensor:
    """Where that takes a copy, a compiled function makes it in each run, and does not hold its weights twice."""
    view = transpose(w)
    if dispatch.has_outer_product(w._ref.node.device.caps) or (copy := _along_rows(view)) is view:
        return view
    return at_run_time(copy, like) if copy._ref.node is not w._ref.node else view


def _packed_back(w: Tensor, g: Tensor) -> Tensor:
    tokens, runs = g.shape[0], -(-w.shape[0] // backward_cpu.RUN)
    room = runs, tokens + backward_cpu.panel_size(w._ref.node.device.caps), backward_cpu.WORDS
    codes = apply(QUANTIZE_GRADIENT, room, dtypes.I32, [(g, Read.STORED)])
    return apply(PACKED_BACK, (tokens, w.shape[1]), dtypes.F32, [(w, Read.STORED), (codes, Read.STORED)])


def sum_over_groups(g: Tensor, shape: Shape) -> Tensor:
    """Sums a gradient over each group of batch entries that shared one matrix of an operand of `shape`."""
    own = (1,) * (g.ndim - len(shape)) + tuple(shape)
    for axis, size in enumerate(own[:-2]):
        if size != g.shape[axis]:
            before, after = g.shape[:axis], g.shape[axis + 1 :]
            runs = g.reshape(dims.product((*before, size)), quotient(g.shape[axis], size), dims.product(after))
            g = sum_to_shape(runs, (runs.shape[0], 1, runs.shape[2])).reshape(*before, size, *after)
    return g.reshape(shape)


def _matmul(w: Tensor, x: Tensor) -> Tensor:
    rows, columns = w.shape[-2:]
    if w._ref.node.layout and w._ref.is_whole and w.ndim == 2:
        flat = x.reshape(-1, columns)
        return _packed(w, flat, (flat.shape[0], rows)).reshape(*x.shape[:-1], rows)
    axes = max(w.ndim, x.ndim)
    a, b = (each[(None,) * (axes - each.ndim)] for each in (w, x))
    batch = [_grouped(m, n) for m, n in zip(a.shape[:-2], b.shape[:-2], strict=True)]
    if None in batch:
        raise ShapeError(f"mul_mat: the batch axes of {w.shape} and {x.shape} do not divide one another")
    if b.ndim > 2 and 0 not in b.shape and (runs := quotient(b.shape[-3], a.shape[-3])) not in (None, 1):
        # The heads that share a matrix become more of its tokens, and so share its loads.
        merged = b._ref.view.reshape((*b.shape[:-3], a.shape[-3], runs * b.shape[-2], columns))
        if merged is not None and isinstance(b.shape[-2], int) and b.shape[-2] < panels.PANEL:
            return _matmul(a, with_view(b, merged)).reshape(*batch, x.shape[-2], rows)
    shape, (across, along) = (*(size or 0 for size in batch), x.shape[-2], rows), a._ref.view.strides[-2:]
    if (
        across == 1
        and (along != 1 or columns == 1)
        and rows != 1
        and dispatch.has_outer_product(w._ref.node.device.caps)
    ):
        return apply(OUTER, shape, dtypes.F32, [(transpose(a), Read.STORED), (b.astype(dtypes.F32), Read.STORED)])
    return _dense(a, b, shape)


def _packed(w: Tensor, x: Tensor, shape: Shape, *plan: Tensor) -> Tensor:
    layout = w._ref.node.layout
    assert isinstance(w.dtype, BlockFormat)
    assert layout is not None
    codes = quantize_activations(x, activations.q8_layout_for(w.dtype, layout, bool(plan), w._ref.node.device.caps))
    schedule = replace(PACKED, tuned=matmul_self_test(w.dtype, True, bool(plan), _is_large(w)))
    return apply(schedule, shape, dtypes.F32, [(w, Read.STORED), (codes, Read.STORED)], indices=plan)


def quantize_activations(x: Tensor, q8: activations.Q8Layout) -> Tensor:
    quantize = Schedule("quantize", dispatch.quantize, (("q8", q8),), tuned=quantize_self_test(q8.group))
    return apply(quantize, (*x.shape[:-1], q8.words), dtypes.I32, [(x, Read.ROW)])


def _dense(w: Tensor, x: Tensor, shape: Shape, *plan: Tensor) -> Tensor:
    schedule = replace(DENSE, tuned=matmul_self_test(w.dtype, False, bool(plan), _is_large(w)))
    return apply(schedule, shape, dtypes.F32, [(_along_rows(each), Read.STORED) for each in (w, x)], indices=plan)


def _along_rows(x: Tensor) -> Tensor:
    """A matmul reads each element many times, so gathering a transposed operand once is cheaper."""
    return cont(x) if x._ref.view.strides[-1] != 1 and isinstance(x.dtype, Scalar) else x


def _grouped(a: Size, b: Size) -> Size | None:
    return a if a == b or quotient(a, b) is not None else b if quotient(b, a) is not None else None


@replayed
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `a @ b`, in f32."""
    check_tensors("@", a, b, axes=1)
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ShapeError(f"@: shapes {a.shape} and {b.shape} do not fit")
    broadcast_shapes("@", a.shape[:-2], b.shape[:-2])
    if b.ndim == 1:
        return mul_mat(a if a.ndim > 1 else a[None], b)[(..., 0) if a.ndim == 1 else ...]
    if can_pack(a):
        return transpose(mul_mat(a, transpose(b)))
    return mul_mat(transpose(b), a)


def matmul_self_test(dtype: DType, packed: bool, routed: bool, raced: bool = False) -> Tuned:
    subject = f"matmuls with {'repacked ' * packed}{dtype} {'experts' if routed else 'matrices'}"
    variants = dispatch.MatmulVariants(packed)
    race = Race(variants.candidates, partial(_large_matmuls, dtype, packed, routed)) if raced else None
    return Tuned(subject, partial(_small_matmuls, dtype, packed, routed), variants, race, dispatch.rivals)


def _is_large(w: Tensor) -> bool:
    return isinstance(size := dims.product(w.shape), int) and size >= RACED_WEIGHTS


def quantize_self_test(group: int) -> Tuned:
    return Tuned(f"rounding to int8 in groups of {group}", partial(_small_quantization, group))


def _normal(device: Device, *shape: int, dtype: DType = dtypes.F32) -> Tensor:
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return tensor(
        values if isinstance(dtype, Scalar) and dtype.is_float else (8 * values).astype(np.int8), dtype, device
    )


def _random_weights(dtype: DType, packed: bool, shape: tuple[int, ...], device: Device) -> Tensor:
    if not isinstance(dtype, BlockFormat):
        return _normal(device, *shape, dtype=dtype)
    # Any bytes will do, if no scale has the highest exponents.
    raw = np.random.default_rng(0).integers(0, 256, dtype.nbytes(int(np.prod(shape))), np.uint8) & 0xBF
    w = from_bytes(raw, dtype, shape, device)
    return repacked(w) if packed else w


def _large_matmuls(dtype: DType, packed: bool, routed: bool, device: Device) -> Callable[[int], Callable[[], object]]:
    """A chain of square matmuls on a prompt, compiled as a model's are. Their values do not matter."""
    is_full = device.info().kind == "discrete" and not routed  # a slow GPU's watchdog would end a long kernel
    side, tokens = RACE_SIDE if is_full else RACE_SIDE // 2, dims.dim("tokens", RACE_TOKENS)
    w = _random_weights(dtype, packed, (4, side, side) if routed else (side, side), device)
    arrays = np.ones((RACE_TOKENS, side), np.float32), np.arange(2 * RACE_TOKENS, dtype=np.int32) % 4
    buffers = [device.upload(each.reshape(-1).view(np.uint8)) for each in arrays]

    def compiled(repetitions: int) -> Callable[[], object]:
        inputs = [
            placeholder(Node(device, *each)) for each in ((dtypes.F32, (tokens, side)), (dtypes.I32, (tokens, 2)))
        ]
        x, ids = map(of_node, inputs)
        for _ in range(repetitions):
            x = mul_mat_id_as_stored(w, x, ids) if routed else mul_mat_as_stored(w, x)
        program, sizes = trace_program(inputs, [x._ref.node], []), {tokens.symbols[0]: RACE_TOKENS}
        outputs = program.allocate_outputs(sizes)
        return lambda: device.read(program.run(buffers, sizes, into=outputs)[0], 4)

    return compiled


def _small_matmuls(dtype: DType, packed: bool, routed: bool, device: Device) -> NDArray[Any]:
    shape = (2, TEST_ROWS, TEST_COLUMNS) if routed else (TEST_ROWS, TEST_COLUMNS)
    w, results = _random_weights(dtype, packed, shape, device), []
    for tokens in TEST_TOKENS:
        x, ids = _normal(device, tokens, TEST_COLUMNS), tensor(np.arange(tokens)[:, None] % 3 % 2, dtypes.I32, device)
        y = mul_mat_id_as_stored(w, x, ids) if routed else mul_mat_as_stored(w, x)
        results.append(y.numpy().reshape(tokens, TEST_ROWS))
    return np.concatenate(results)


def _small_quantization(group: int, device: Device) -> NDArray[Any]:
    q8 = Q8Layout(TEST_COLUMNS * 2, group, 16, 1)
    words = quantize_activations(_normal(device, 3, q8.columns), q8).numpy().reshape(-1, q8.size // 4)
    codes, floats = np.split(words[:, : CHUNK // 4 + 1 + CHUNK // group], [CHUNK // 4], 1)
    return np.hstack([codes.copy().view(np.int8), floats.copy().view(np.float32)])

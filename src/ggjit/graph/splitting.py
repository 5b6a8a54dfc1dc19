"""Cuts a step whose tensors need more bindings than the device has into steps over parts of them."""

from dataclasses import replace
from typing import Any

from ggjit.backends import Device
from ggjit.graph.dims import bound
from ggjit.graph.fusion import Step
from ggjit.graph.nodes import Node
from ggjit.kernels.core import maps, transpose
from ggjit.kernels.core.sources import Computed, Stored


def split(step: Step, device: Device) -> list[tuple[Step, dict[Node, range]]]:
    """The steps, each with the bytes that it touches of each node. A step that fits comes back whole, with none.

    Only a map of elements or of rows can be cut, since there a part of the output needs only that part of each input.
    """
    everything = step.sources
    views = [part for part in everything if isinstance(part, Stored)]
    kinds = {part.formula.kind for part in everything if isinstance(part, Computed)}
    fixed = all(isinstance(n, int) for view in views for n in (*view.buffer.shape, *view.shape, *view.strides))
    is_map = step.template in (maps.fill, transpose.copy_transposed)
    if not is_map or "index" in kinds or not fixed or any(view.layout for view in views):
        return [(step, {})]
    if sum(device.bindings_for(node.nbytes(bound)) for node in {view.buffer for view in views}) <= device.bindings:
        return [(step, {})]
    return _halves(step, device, axes=len(step.output.shape) - ("row" in kinds))


def _halves(step: Step, device: Device, axes: int) -> list[tuple[Step, dict[Node, range]]]:
    spans = _spans(step)
    axis = next((axis for axis in range(axes) if step.output.shape[axis] > 1), None)
    # A span that starts inside a binding takes one more.
    if axis is None or sum(device.bindings_for(len(span)) + 1 for span in spans.values()) <= device.bindings:
        return [(step, spans)]
    if all(device.bindings_for(len(span)) == 1 for span in spans.values()):  # smaller parts would need no fewer
        return [(step, spans)]
    size = step.output.shape[axis]

    def narrowed(source: Any, start: int, count: int) -> Any:
        shape = (*source.shape[:axis], count, *source.shape[axis + 1 :])
        if isinstance(source, Stored):
            return replace(source, shape=shape, offset=source.offset + start * source.strides[axis])
        return replace(source, shape=shape, operands=tuple(narrowed(each, start, count) for each in source.operands))

    pieces = []
    for half in ((0, size // 2), (size // 2, size - size // 2)):
        output, *inputs = (narrowed(source, *half) for source in (step.output, *step.inputs))
        pieces += _halves(replace(step, output=output, inputs=tuple(inputs)), device, axes)
    return pieces


def _spans(step: Step) -> dict[Node, range]:
    spans: dict[Node, range] = {}
    for view in (part for part in step.sources if isinstance(part, Stored)):
        reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
        first, last = (view.offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        start, stop = first // view.dtype.block * view.dtype.size, (last // view.dtype.block + 1) * view.dtype.size
        known = spans.get(view.buffer, range(start, stop))
        spans[view.buffer] = range(min(start, known.start), max(stop, known.stop))
    return spans

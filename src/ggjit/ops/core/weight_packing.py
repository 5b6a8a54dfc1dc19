"""Concatenating and repacking weights as they load, a piece at a time, so that they are never in memory twice."""

from collections.abc import Sequence

from ggjit.graph import Node, Program, Storage, View
from ggjit.graph.dims import bound
from ggjit.graph.plan_cache import PlanCache
from ggjit.ops.copies import write_into
from ggjit.ops.core.creation import materialize
from ggjit.ops.core.tensor import Tensor, of_node, with_view
from ggjit.ops.matmul import pack

PIECE_BYTES = 32 << 20


def materialize_packed(matrices: Sequence[Tensor], plans: PlanCache | None = None) -> Tensor:
    """`materialize(pack(matrices))`."""
    packed = pack(matrices)
    node = packed._ref.node
    if node.nbytes(bound) <= PIECE_BYTES:
        return materialize(packed, plans=plans)
    buffer, axis, start = node.device.allocate(node.nbytes(bound), lasting=True), max(packed.ndim - 2, 0), 0
    result = Node(node.device, node.dtype, node.shape, layout=node.layout)
    for matrix in matrices:
        # What is still to be computed would be computed whole for each piece.
        source = materialize(matrix, lasting=False) if matrix._ref.node.op else matrix
        storage, place = source._ref.node.storage, View.of(node.shape).narrow(axis, start, matrix.shape[axis])
        assert storage is not None
        step = max(1, len(matrix) * PIECE_BYTES // matrix.dtype.nbytes(matrix.size))
        for first in range(0, len(matrix), step):
            count = min(step, len(matrix) - first)
            written = write_into(
                with_view(of_node(result), place.narrow(0, first, count)), source[first : first + count]
            )
            Program(node.device, [result], [written._ref.node], donated=[result]).run([buffer], {})
            node.device.done_reading(storage.buffer)
        start += matrix.shape[axis]
    return of_node(result.settle(Storage(buffer, node.layout)))

"""Runs a long prompt's matmuls on the GPU even where their weights are in system memory, like llama.cpp's op offload.

Each matrix is sent in every such pass, and repacked there. Attention and the cache stay where the split put them.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ggjit import dtypes
from ggjit.backends import Buffer, Device
from ggjit.errors import OutOfMemoryError
from ggjit.graph import Dim, Node, trace_program
from ggjit.graph.dims import Symbol, bound
from ggjit.graph.nodes import Ref, Schedule, ancestry
from ggjit.graph.placement import MOVE, moved, streamed
from ggjit.graph.program import Executable
from ggjit.kernels.core.sources import Formula
from ggjit.ops import matmul
from ggjit.ops.core.tensor import Tensor, of_node

MIN_TOKENS = 32  # that a matrix must multiply to be worth sending; an expert gets only its share of a batch
COPIES = 4  # of the largest matrix that the GPU needs room for: as sent, repacked, and the buffers of smaller ones
SMALL_BYTES = 1 << 20  # a norm's weight or a bias of up to this size is kept on the GPU too


class OpOffload:
    """A second program for a traced model, if it has matrices to send and a GPU with room for them."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], donated: Sequence[Node], tokens: Dim) -> None:
        self.program: Executable | None = None
        self.min_tokens, self._tokens = 0, tokens.symbols[0]
        gpus = [each for each in dict.fromkeys(node.device for node in inputs) if each.takes_offload]
        if not gpus:
            return
        gpu, nodes = gpus[0], ancestry(outputs)
        free = gpu.free_bytes()

        def fits(matrix: Node) -> bool:
            nbytes = matrix.nbytes(bound)
            return (free is None or COPIES * nbytes <= free) and gpu.bindings_for(nbytes) <= gpu.bindings // 2

        batches = {node: _min_tokens(node, tokens) for node in nodes}
        chosen = {node: n for node, n in batches.items() if 0 < n <= bound(tokens) and fits(node.inputs[0].node)}
        if chosen:
            self.min_tokens = max(chosen.values())
            try:
                self.program = trace_program(inputs, _offloaded(nodes, outputs, set(chosen), gpu), donated)
            except OutOfMemoryError as error:
                _warn(error)

    def run(
        self, inputs: list[Buffer], sizes: Mapping[Symbol, int], threads: int | None, into: Sequence[Buffer]
    ) -> bool:
        """Whether it ran the pass. One that it began and could not finish is safe to run again."""
        if self.program and sizes[self._tokens] >= self.min_tokens:
            try:
                self.program.run(inputs, sizes, threads, into)
                return True
            except OutOfMemoryError as error:
                self.release(error)
        return False

    def release(self, error: OutOfMemoryError) -> None:
        """Gives its memory back for good."""
        self.program = None
        _warn(error)


def _warn(error: OutOfMemoryError) -> None:
    warnings.warn(f"the CPU will read prompts for its layers alone, because {error}", RuntimeWarning, stacklevel=2)


def _min_tokens(node: Node, tokens: Dim) -> int:
    """For a matmul of every token with a matrix in system memory, the batch from which to send it. Otherwise 0."""
    if not (isinstance(node.op, Schedule) and node.op.name == matmul.PACKED.name and node.device.maps_files):
        return 0
    w, _, *plan = node.inputs
    if not w.node.storage or not w.is_whole or len(w.node.shape) != 2 + len(plan) or node.shape[0] != tokens:
        return 0
    if not plan:
        return MIN_TOKENS
    experts, used = bound(w.node.shape[0]), bound(node.shape[1])
    return -(-MIN_TOKENS * experts // used) if plan[0].node.op is matmul.ROUTE else 0  # other plans are attention's


def _offloaded(nodes: Sequence[Node], outputs: Sequence[Node], matmuls: set[Node], gpu: Device) -> list[Node]:
    """The outputs of a copy of the graph, with these matmuls on the GPU, and the formulas that follow them too."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for ref in node.inputs:
            users[ref.node].append(node)
    copies: dict[Node, Node] = {}

    def copied(ref: Ref) -> Ref:
        return Ref(copies.get(ref.node, ref.node), ref.view)

    def on_gpu(ref: Ref) -> Tensor:
        node = copied(ref).node
        return Tensor(Ref(node if node.device is gpu else moved(node, gpu), ref.view))

    def feeds_the_cpu(user: Node) -> bool:
        """Whether a kernel of the CPU's own reads it, as attention does RoPE's result."""
        if isinstance(user.op, Formula) or user.op is MOVE or user in matmuls:
            return False
        return not (user in quantized and all(each in matmuls for each in users[user]))

    def follows(node: Node) -> bool:
        operands = [copied(ref).node for ref in node.inputs]
        return (
            isinstance(node.op, Formula)
            and node.dtype is dtypes.F32
            and any(each.device is gpu for each in operands)
            and all(each.dtype.size <= 4 and (each.traced or each.nbytes(bound) <= SMALL_BYTES) for each in operands)
            and not any(map(feeds_the_cpu, users[node]))
        )

    quantized = {node.inputs[1].node for node in matmuls if node.inputs[0].node.layout}
    for node in nodes:
        if node in matmuls:
            stored, rows, *plan = node.inputs
            rows = rows.node.inputs[0] if rows.node in quantized else rows
            x, w = on_gpu(rows), of_node(streamed(stored.node, gpu, after=copied(rows).node))
            w = matmul.pack([w]) if matmul.can_pack(w, w.ndim) else w
            if plan:
                ids = on_gpu(plan[0].node.inputs[1]).reshape(node.shape[:2])
                copies[node] = matmul.mul_mat_id_as_stored(w, x, ids)._ref.node
            else:
                copies[node] = matmul.mul_mat_as_stored(w, x)._ref.node
        elif node.op is MOVE:  # the plan moves each value to wherever it is then needed
            copies[node] = copied(node.inputs[0]).node
        elif node.op:
            device = gpu if node.device.maps_files and follows(node) else node.device
            copies[node] = node.copy(device, tuple(map(copied, node.inputs)))
            copies[node].runs_on = node.runs_on if device is node.device else gpu
    return [
        copies[node] if copies[node].device is node.device else moved(copies[node], node.device) for node in outputs
    ]

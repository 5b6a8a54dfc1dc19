"""A graph that spans devices, made ready to run: a `Program` for each segment, and the moves between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from ggjit.backends import Buffer, Device
from ggjit.graph.dims import Symbol, resolve
from ggjit.graph.nodes import Node, ancestry
from ggjit.graph.placement import MOVE, Segment, carry, partition
from ggjit.graph.program import Executable, Program, no_value
from ggjit.system import process


class MultiDeviceProgram(Executable):
    def __init__(
        self, inputs: Sequence[Node], outputs: Sequence[Node], donated: Collection[Node] = (), lasting: bool = False
    ) -> None:
        self.inputs, self._lasting, self._lock = inputs, lasting, process.lock()
        pieces, self._results = partition(outputs, donated)
        self.moves = [each for each in pieces if isinstance(each, Node)]
        self._work: list[tuple[list[Node], Program | None, list[Node]]] = []  # what it reads, and the memory it needs
        overwritten, arenas = set[Node](), defaultdict[Device, list[Buffer]](list)
        for each in pieces:
            if isinstance(each, Segment):
                given, own = list(each.arguments), [each.arguments[node] for node in each.donated]
                program = Program(
                    each.device, list(each.arguments.values()), each.outputs, own, shared=arenas[each.device]
                )
                overwritten.update(given[position] for position in program.overwritten)
                self._work.append((given, program, program.fresh))
            else:
                self._work.append(([each.inputs[0].node], None, [each]))
        read = [node for given, _, _ in self._work for node in given]
        self._constants = {node: node.storage.buffer for node in read if node.storage}  # which are streamed
        if any(node.op is None and node not in inputs and not node.storage for node in read):
            raise no_value()
        self.overwritten = [position for position, node in enumerate(inputs) if node in overwritten]
        made = {node for _, _, fresh in self._work for node in fresh}
        self.fresh = [node for node in self._results if node in made]
        self._slots = self._share(made.difference(self._results))
        self._buffers: dict[int, Buffer] = {}
        self._sizes: Mapping[Symbol, int] | None = None  # for which they are known to be large enough

    def _share(self, passing: set[Node]) -> dict[Node, int]:
        """Assigns the values that pass between segments to a few buffers, kept so that none is bound again."""
        last = {node: number for number, (given, _, _) in enumerate(self._work) for node in given}
        slots: dict[Node, int] = {}
        free: dict[tuple[Device, bool], list[int]] = defaultdict(list)

        def fitting(node: Node) -> list[int]:
            """Streamed constants keep to their own buffers, or all would grow to their size."""
            return free[node.device, node.op is MOVE and node.inputs[0].node in self._constants]

        for number, (given, _, fresh) in enumerate(self._work):
            for node in filter(passing.__contains__, fresh):
                slots[node] = fitting(node).pop() if fitting(node) else len(slots)
            for node in given:
                if node in passing and last[node] == number:
                    fitting(node).append(slots[node])
        return slots

    @property
    def programs(self) -> list[Program]:
        return [program for _, program, _ in self._work if program]

    def given(self, program: Program) -> Sequence[Node]:
        return next(given for given, each, _ in self._work if each is program)

    def _run(self, buffers: list[Buffer], sizes: Mapping[Symbol, int], threads: int | None) -> list[Buffer]:
        size, held = partial(resolve, values=sizes), dict(zip((*self.inputs, *self.fresh), buffers, strict=True))
        with self._lock:
            if sizes != self._sizes:
                needs = [(node.nbytes(size), slot, node.device) for node, slot in self._slots.items()]
                for nbytes, slot, device in sorted(needs, key=lambda need: -need[0]):
                    if slot not in self._buffers or self._buffers[slot].nbytes < nbytes:
                        self._buffers[slot] = device.allocate(nbytes)
                self._sizes = dict(sizes)
            held.update(self._constants)
            held.update((node, self._buffers[slot]) for node, slot in self._slots.items())
            for given, program, fresh in self._work:
                if program:
                    buffers = program.run([held[node] for node in given], sizes, threads, [held[n] for n in fresh])
                    held.update(zip(program.outputs, buffers, strict=True))
                else:
                    (source,), (target,) = given, fresh
                    carry(target.nbytes(size), source.device, held[source], target.device, held[target])
        return [held[node] for node in self._results]


def plan(
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    donated: Collection[Node] = (),
    lasting: bool = False,
    shared: list[Buffer] | None = None,
) -> Executable:
    """A `Program` if the whole graph is on one device, and else a `MultiDeviceProgram`."""
    device = outputs[0].device
    if all(node.device is device is node.runs_on for node in (*inputs, *ancestry(outputs))):
        return Program(device, inputs, outputs, donated, lasting, shared)
    return MultiDeviceProgram(inputs, outputs, donated, lasting)

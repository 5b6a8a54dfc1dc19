"""Partitioning a graph that spans devices into single-device segments and the moves between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ggjit.backends import Buffer, Device
from ggjit.graph.dims import bound
from ggjit.graph.nodes import EMPTY, Node, Read, Ref, Schedule, Storage, ancestry

MOVE = Schedule("move", None, moves=True)  # the bytes of a node that is on another device


def moved(node: Node, device: Device) -> Node:
    return Node(device, node.dtype, node.shape, MOVE, (node.whole(),), (Read.STORED,), layout=node.layout)


def streamed(constant: Node, device: Device, after: Node) -> Node:
    """A move that happens in each run, once `after` is computed, so that few such constants are there at a time."""
    node = moved(constant, device)
    return node.copy(device, (*node.inputs, after.whole()))


def carry(nbytes: int, source: Device, held: Buffer, target: Device, into: Buffer) -> None:
    if nbytes:
        source.send(held, nbytes, target, into)


@dataclass(frozen=True)
class Segment:
    """Work for one device that needs nothing of another while it runs. Its graph ends at `arguments`."""

    device: Device
    arguments: dict[Node, Node]  # for each value that it is given, the node that stands for it
    outputs: list[Node]
    donated: list[Node]  # of the values


def partition(outputs: Sequence[Node], donated: Collection[Node]) -> tuple[list[Node | Segment], list[Node]]:
    """The moves and segments in an order in which they can run, and the node among them for each output."""
    results = _with_moves(outputs)
    nodes = [node for node in ancestry(results) if node.op is not None]
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for ref in node.inputs:
            users[ref.node].append(node)
    rounds = _rounds(nodes, users)
    groups: dict[tuple[int, Node | Device], list[Node]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: (rounds[node], node.op is not MOVE)):
        groups[rounds[node], node if node.op is MOVE else node.device].append(node)

    def segment(number: int, device: Device, own: dict[Node, None]) -> Segment:
        arguments: dict[Node, Node] = {}

        def argument(node: Node) -> Node:
            if node in own or node.storage or (node.op is None and not node.traced):
                return node
            return arguments.setdefault(node, Node(device, node.dtype, node.shape, layout=node.layout))

        for node in own:
            node.inputs = tuple(Ref(argument(ref.node), ref.view) for ref in node.inputs)
        needed = [node for node in own if node in results or any(user not in own for user in users[node])]
        last = [node for node in arguments if node in donated and max(map(rounds.__getitem__, users[node])) == number]
        return Segment(device, arguments, needed, last)

    return [
        key if isinstance(key, Node) else segment(number, key, dict.fromkeys(own))
        for (number, key), own in groups.items()
    ], results


def _with_moves(outputs: Sequence[Node]) -> list[Node]:
    """The outputs of a copy of the graph, in which each op is on the device that runs it, and so are its operands."""
    copies: dict[Node, Node] = {}
    elsewhere: dict[tuple[Node, Device], Node] = {}  # so that a value crosses to a device only once

    def on(device: Device, node: Node) -> Node:
        if node.device is device:
            return node
        if (node, device) not in elsewhere:
            elsewhere[node, device] = copy = moved(node, device)
            if node.op is EMPTY:
                copy.op, copy.inputs, copy.reads = EMPTY, (), ()
            elif node.storage:  # a constant crosses now, and not in each run
                buffer = device.allocate(nbytes := node.nbytes(bound))
                carry(nbytes, node.device, node.storage.buffer, device, buffer)
                copy.settle(Storage(buffer, node.layout, frozen=True))
        return elsewhere[node, device]

    for node in ancestry(outputs):
        if node.op is None:
            copies[node] = node
        elif node.op is MOVE and len(node.inputs) > 1:
            copies[node] = node.copy(node.device, tuple(copies[ref.node].whole() for ref in node.inputs))
        elif node.op is MOVE:
            copies[node] = on(node.device, copies[node.inputs[0].node])
        else:
            inputs = tuple(Ref(on(node.runs_on, copies[ref.node]), ref.view) for ref in node.inputs)
            copies[node] = node.copy(node.runs_on, inputs)
    results: list[Node] = []
    for node in outputs:
        result = on(node.device, copies[node])
        results.append(moved(result, node.device) if result in results else result)  # each needs memory of its own
    return results


def _rounds(nodes: list[Node], users: dict[Node, list[Node]]) -> dict[Node, int]:
    """A round is its moves, and then a segment for each device. Work is put off until something needs it."""
    rounds: dict[Node, int] = {}
    for node in nodes:
        rounds[node] = max((rounds.get(ref.node, 0) for ref in node.inputs), default=0) + (node.op is MOVE)
    for node in reversed(nodes):
        rounds[node] = min((rounds[user] - (user.op is MOVE) for user in users[node]), default=rounds[node])
    return rounds

"""No value is written over while it is still needed, in seeded random graphs. Nothing is compiled: plans are walked."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggjit as gg
from ggjit import lang
from ggjit.backends import Buffer, get_device
from ggjit.backends.cpu import CpuDevice
from ggjit.graph import MultiDeviceProgram, Node, memory_plan, multi_device, placeholder, program
from ggjit.graph.dims import bound
from ggjit.graph.lowering import Lowered
from ggjit.graph.nodes import ancestry
from ggjit.ops.core.tensor import of_node

SIDE = 40
SEEDED = settings(max_examples=80, deadline=None, derandomize=True)

# Each takes two tensors of (rows, SIDE) and row numbers, and gives (rows, SIDE). Their temporaries differ in size.
STEPS = [
    lambda a, b, ids: a + b,
    lambda a, b, ids: a[:, ::-1] * b,
    lambda a, b, ids: gg.sum_rows(a)[:, ::-1] - b,
    lambda a, b, ids: (a @ b.T) @ a,
    lambda a, b, ids: gg.concat([a, b, a], 1)[:, 1::3],
    lambda a, b, ids: gg.get_rows(a.astype("f16"), ids).astype("f32"),
    lambda a, b, ids: gg.set_rows(a, b, ids),
    lambda a, b, ids: gg.set_rows(a, b + 1, ids),
    lambda a, b, ids: gg.cpy(b[:, :3], a, np.s_[:, 4:7]),
]


class Idle(CpuDevice):
    def __init__(self, arena_bytes, bindings):
        super().__init__(get_device().target)
        self.arena_bytes, self.bindings = arena_bytes, bindings

    def allocate(self, nbytes, lasting=False):
        return Buffer(nbytes)

    def record(self, launches):
        return SimpleNamespace(run=lambda *_: None)


@pytest.fixture(scope="module", autouse=True)
def one_kernel_for_all():
    kernel = lang.build("idle", get_device().caps, lambda: lang.tasks(1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "lower", lambda step, *_: Lowered((kernel,), (step.node, *step.reads), ()))
        yield


def planned(seed, device_count):
    rng = np.random.default_rng(seed)
    devices = [Idle(rng.choice([0, 4096, 1 << 62]), rng.choice([5, 32])) for _ in range(device_count)]
    rows = gg.dim("rows", 16) if rng.integers(2) else int(rng.integers(2, 17))
    kinds = [(gg.dtypes.F32, (rows, SIDE))] * 2 + [(gg.dtypes.I32, (rows,))]
    inputs = [placeholder(Node(devices[0], *kind)) for kind in kinds]
    *values, ids = map(of_node, inputs)
    for _ in range(rng.integers(3, 20)):
        a, b = (values[max(len(values) - rng.geometric(chance), 0)] for chance in (0.6, 0.25))
        device = rng.choice(devices) if rng.integers(3) == 0 else a._ref.node.device
        values.append(rng.choice(STEPS)(*(x.to(device) for x in (a, b, ids))))
    outputs = list(dict.fromkeys(values[n]._ref.node for n in (*rng.integers(2, len(values), 2), -1)))
    donated = [node for node in inputs[:2] if rng.integers(2)]
    assert all(node.traced for node in ancestry(outputs) if node.op is None)
    return multi_device.plan(inputs, outputs, donated), donated


def walk(plan, donated):
    """Follows which values are intact, and where, from launch to launch."""

    def overlap(one, other):
        return one[0] == other[0] and max(one[1], other[1]) < min(one[2], other[2])

    intact = {node: (position, 0, node.nbytes(bound)) for position, node in enumerate(plan.inputs)}
    has_content = {*plan.inputs, *(step.node for step in plan.launched)}
    for step, launch in zip(plan.launched, plan.launches, strict=True):
        nodes = zip((step.node, *step.reads), launch.buffers, strict=True)
        written, *read = ((at, start, start + node.nbytes(bound)) for node, (at, start) in nodes)
        assert isinstance(written[0], int) or written[2] <= written[0].nbytes
        for node, place in zip(step.reads, read, strict=True):
            assert node not in has_content or intact.get(node) == place, "a value was lost before it was read"
            assert not overlap(place, written), "a kernel writes over its own operand"
        assert step.overwrites not in has_content or intact.get(step.overwrites) == written
        intact = {node: place for node, place in intact.items() if not overlap(place, written)} | {step.node: written}
    kept = {*plan.outputs, *plan.inputs}.difference(donated)
    assert kept & has_content <= set(intact), "a result or an argument was lost"


@SEEDED
@given(st.integers(0, 2**32))
def test_in_a_program(seed):
    walk(*planned(seed, 1))


def walk_between_devices(plan, donated):
    """Follows which value each buffer holds through runs of several sizes."""
    holds, size = {}, None

    def watched(part):
        def run(buffers, sizes, threads, into):
            assert [holds[buffer] for buffer in buffers] == plan.given(part), "a value was lost between segments"
            assert len({*buffers, *into}) == len(buffers) + len(into), "a segment writes over its own operand"
            results = program.Program.run(part, buffers, sizes, threads, into)
            holds.update(zip(results, part.outputs, strict=True))
            assert all(buffer.nbytes >= holds[buffer].nbytes(size) for buffer in results)
            return results

        return run

    def carry(nbytes, source, held, target, into):
        move = next(moves)
        assert holds[held] is move.inputs[0].node, "a value was lost between segments"
        assert held is not into
        assert nbytes <= min(held.nbytes, into.nbytes)
        holds[into] = move

    for part in plan.programs:
        walk(part, [part.inputs[position] for position in part.overwritten])
        part.run = watched(part)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multi_device, "carry", carry)
        for rows in (3, 16, 1):
            sizes, moves = {("rows", 16): rows}, iter(plan.moves)
            size = lambda each, sizes=sizes: gg.graph.dims.resolve(each, sizes)  # noqa: E731
            holds = {Buffer(node.nbytes(size)): node for node in plan.inputs}
            arguments = dict(holds)
            results = plan.run(list(arguments), sizes)
            assert [holds[buffer] for buffer in results] == plan._results
            assert not {*results} & {*plan._buffers.values()}, "the next run would write over a result"
            assert all(holds[buffer] is node or node in donated for buffer, node in arguments.items())


@SEEDED
@given(st.integers(0, 2**32), st.integers(2, 3))
def test_between_devices(seed, device_count):
    plan, donated = planned(seed, device_count)
    (walk_between_devices if isinstance(plan, MultiDeviceProgram) else walk)(plan, donated)


def test_the_walks_notice_memory_that_is_reused_too_soon(monkeypatch):
    def walk_all(walker, device_count):
        for seed in range(30):
            plan, donated = planned(seed, device_count)
            if isinstance(plan, MultiDeviceProgram) == (device_count > 1):
                walker(plan, donated)

    with monkeypatch.context() as patch:
        patch.setattr(MultiDeviceProgram, "_share", lambda self, passing: dict.fromkeys(passing, 0))
        with pytest.raises(AssertionError, match=r"between segments|its own operand"):
            walk_all(walk_between_devices, 2)
    lifetime = memory_plan.Lifetime
    monkeypatch.setattr(
        memory_plan, "Lifetime", lambda nbytes, first, last: lifetime(nbytes, first, max(first, last - 1))
    )
    with pytest.raises(AssertionError, match=r"was lost|its own operand"):
        walk_all(walk, 1)

"""The rules that simplify index arithmetic must never change a value."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggjit import lang
from ggjit.lang.fold import BINARY
from ggjit.lang.ir import Op, walk

CAPS = lang.Capabilities(lanes=8)
MULTIPLES = (1, 8, 24)


def interpret(node, params):
    """Each lane's value, by the nodes alone."""
    if node.op is Op.CONST:
        return list(node.attr)
    if node.op is Op.PARAM:
        return [params[node.attr]]
    args = [interpret(arg, params) for arg in node.args]
    if node.op is Op.PACK:
        return args[0] * node.type.lanes
    return [BINARY[node.op](a, b) for a, b in zip(*args, strict=True)]


leaves = st.tuples(st.sampled_from(["scalar", "ramp"]), st.integers(0, 2))
constants = st.sampled_from([1, 2, 3, 4, 5, 8, 12, 16, 20, 32])
expressions = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.just(operator.add), inner, inner)
        | st.tuples(st.sampled_from([operator.add, operator.mul, operator.floordiv, operator.mod]), inner, constants)
    ),
    max_leaves=6,
)


def fold(expression, scalar, ramp):
    if isinstance(expression, int):
        return expression
    kind, *rest = expression
    if isinstance(kind, str):
        return ramp(scalar(rest[0])) if kind == "ramp" else scalar(rest[0])
    return kind(*(fold(each, scalar, ramp) for each in rest))


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(expressions, st.tuples(*[st.integers(0, 50)] * 3))
def test_simplified_indices_keep_their_values_and_their_facts_hold(expression, draws):
    params = [draw * multiple for draw, multiple in zip(draws, MULTIPLES, strict=True)]
    expected = np.broadcast_to(fold(expression, params.__getitem__, lambda start: start + np.arange(8)), 8)

    def body():
        lang.tasks(1)
        value = fold(expression, lambda n: lang.param(n, lang.I64, MULTIPLES[n]), lambda start: lang.ramp(start, 8))
        assert np.array_equal(np.broadcast_to(interpret(value.node, params), 8), expected)
        assert not (expected % value.multiple if value.multiple else expected).any()
        if value.spread:
            assert np.array_equal(interpret(value.spread[0].node, params)[0] + np.array(value.spread[1]), expected)

    lang.build("test", CAPS, body)


def loads(index):
    def body():
        at = lang.ramp(lang.tasks(4) * 8, 8)
        lang.argument(0, constant=False).store(at * 4, lang.argument(1).load(lang.F32, index(at) * 4))

    found = [node for node in walk(lang.build("test", CAPS, body).body) if node.op is Op.LOAD]
    return [(node.args[0].type.lanes, node.type.lanes) for node in found]


@pytest.mark.parametrize(
    ("index", "offsets_and_lanes"),
    [
        (lambda at: at + 5, (1, 8)),
        (lambda at: at + 1 - at % 2 * 2, (1, 8)),
        (lambda at: at // 2, (1, 4)),
        (lambda at: at // 32, (1, 1)),
        (lambda at: at * 7, (8, 8)),
    ],
)
def test_only_scattered_indices_gather(index, offsets_and_lanes):
    assert loads(index) == [offsets_and_lanes]


def escapes():
    with lang.loop(lang.tasks(1)) as counter:
        inner = counter + 1
    lang.argument(0, constant=False).store(0, inner)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (escapes, "outside the block"),
        (lambda: lang.tasks(1) + 0.5, "differ in type"),
        (lambda: bool(lang.tasks(1) < 2), "not known while it is built"),
        (lambda: lang.tasks(1, workgroup=64), "exceed the device"),
        (lambda: None, "how many tasks"),
        (lambda: lang.argument(0).store(lang.tasks(1), lang.const(1.0, lang.F32), 2), "cannot make"),
    ],
)
def test_faulty_kernels_are_refused(body, message):
    with pytest.raises(TypeError, match=message):
        lang.build("test", CAPS, body)


@pytest.mark.parametrize("space", ["private", "shared"])
def test_a_gpus_arrays_are_read_only_at_whole_words(space):
    def body(step):
        word = lang.array(lang.U32, 8, space).buffer.load(lang.U32, lang.tasks(4) * step)
        lang.argument(0, constant=False).store(0, word)

    gpu = lang.Capabilities(lanes=1, shared_bytes=32)
    lang.build("test", gpu, lambda: body(4))
    with pytest.raises(TypeError, match="load"):
        lang.build("test", gpu, lambda: body(1))


def test_dead_code_and_constant_branches_go():
    def body():
        task = lang.tasks(4)
        with lang.loop(task):
            lang.Var(task).value += 1
        with lang.when(lang.index(1) < 0):
            lang.argument(1, constant=False).store(0, task)
        lang.argument(0, constant=False).store(0, task)

    assert [node.op for node in walk(lang.build("test", CAPS, body).body)] == [Op.TASK, Op.STORE]

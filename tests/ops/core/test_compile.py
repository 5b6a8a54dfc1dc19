import collections
import dataclasses
import gc
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.counting import Counting

import ggjit as gg

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
ROWS = gg.dim("rows", 8)


def counted(function, **options):
    calls = []

    def traced(*args, **kwargs):
        calls.append(1)
        return function(*args, **kwargs)

    return gg.compile(traced, **options), calls


def write(table, row):
    """Row 1 becomes `row`."""
    return gg.set_rows(table, row, gg.tensor([1], device=table._ref.node.device))


def written(table, row):
    result = table.copy()
    result[1] = row
    return result


def test_it_traces_once_for_each_signature():
    step, calls = counted(lambda x, factor: x * factor)
    signatures = [(TABLE, 2), (TABLE, 3), (TABLE[:2], 2), (TABLE.astype(np.float16), 2), (TABLE, 0.0), (TABLE, -0.0)]
    for array, factor in signatures * 2:
        assert step(gg.tensor(array), factor).tobytes() == (array * factor).tobytes()
    assert_array_equal(step(gg.tensor(TABLE.T).T + 1, 2), 2 * TABLE + 2)
    assert len(calls) == len(signatures)


def test_results_outlive_later_calls():
    step = gg.compile(lambda x: x + 1)
    assert [y.item() for y in [step(gg.tensor(float(n))) for n in range(3)]] == [1, 2, 3]


def test_what_does_not_depend_on_arguments_is_computed_once():
    device = Counting()
    weights = device.tensor(TABLE)
    step = gg.compile(lambda x: (x + weights * 2, weights + 1))
    step(weights)
    before = device.launches
    total, constant = step(device.tensor(TABLE))
    assert_array_equal(total, 3 * TABLE)
    assert_array_equal(constant, TABLE + 1)
    assert device.launches == before + 1


def test_containers_keep_their_kinds():
    Pair = collections.namedtuple("Pair", "a b")

    @dataclasses.dataclass(eq=False, frozen=True)
    class State:
        x: gg.Tensor
        dtype: object

    @gg.compile
    def step(state, *, extra):
        y = state.x + extra["pair"].a
        return collections.OrderedDict(state=State(y, state.dtype), rest=[Pair(y.T, state.x[1:]), None, "text"])

    for shift in (0, 5):
        x = gg.tensor(TABLE + shift)
        result = step(State(x, x.dtype), extra={"pair": Pair(x, 3)})
        assert type(result) is collections.OrderedDict
        assert (result["state"].dtype is x.dtype, result["rest"][1:]) == (True, [None, "text"])
        assert_array_equal(result["state"].x, 2 * (TABLE + shift))
        assert_array_equal(result["rest"][0].a, 2 * (TABLE + shift).T)
        assert_array_equal(result["rest"][0].b, TABLE[1:] + shift)


def test_it_decorates_a_method():
    class Layer:
        def __init__(self, factor):
            self.factor = factor

        @gg.compile
        def __call__(self, x):
            return x * self.factor

    assert [Layer(factor)(gg.tensor(2.0)).item() for factor in (3, 4)] == [6, 8]


@pytest.mark.parametrize("shape", [(4, 3), (12,), (2, 2, 3)])
def test_a_donated_tensor_is_written_in_place(shape):
    device = Counting()
    step = gg.compile(lambda table, row: write(table.reshape(4, 3), row).reshape(shape), donate="table")
    table = device.tensor(TABLE).reshape(shape)
    buffer = table._ref.node.storage.buffer
    for value in range(3):
        table = step(table, device.tensor([[value] * 3]))
    assert (device.launches, device.copies, table._ref.node.storage.buffer) == (3, 0, buffer)
    assert_array_equal(table, written(TABLE, 2).reshape(shape))


def test_an_argument_is_donated_however_it_is_passed():
    device = Counting()
    step = gg.compile(lambda row, unused=0, table=None: write(table, row), donate=2)
    assert_array_equal(step(device.tensor([[7] * 3]), table=device.tensor(TABLE)), written(TABLE, 7))
    assert (device.launches, device.copies) == (1, 0)


def test_reads_of_the_old_value_come_before_the_write(device):
    step = gg.compile(lambda table, row: (write(table, row), table + 1), donate=0)
    new, old = step(gg.tensor(TABLE, device=device), gg.tensor([[7.0] * 3], device=device))
    assert_array_equal(new, written(TABLE, 7))
    assert_array_equal(old, TABLE + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda write, t, r: [write(t, r) - t],
        lambda write, t, r: [write(t, r), t],
        lambda write, t, r: [write(t, r), t[1:2]],
        lambda write, t, r: [write(t, r), write(t, r + 1)],
        lambda write, t, r: [write(t, t[2:3] + r)],
        lambda write, t, r: [first := write(t, r), write(first, r + 1), t * 2],
    ],
)
@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_a_write_never_changes_a_value_that_is_still_needed(function, donate):
    table, row = gg.tensor(TABLE), np.full((1, 3), 7, np.float32)
    results = gg.compile(lambda t, r: function(write, t, r), donate)(table, gg.tensor(row))
    assert_array_equal(np.concatenate(results), np.concatenate(function(written, TABLE, row)))
    if not donate:
        assert_array_equal(table, TABLE)


def test_memory_that_is_shared_is_copied_before_a_write():
    table, row = gg.tensor(TABLE), gg.tensor([[7.0] * 3])
    twice = gg.compile(lambda a, b: write(a, row) - b, donate=0)
    assert_array_equal(twice(table, table), written(TABLE, 7) - TABLE)
    reader = gg.compile(lambda x: x + table)
    reader(row)
    assert_array_equal(gg.compile(write, donate=0)(table, row), written(TABLE, 7))
    assert_array_equal(reader(row), TABLE + 7)


def test_use_after_donation_is_an_error():
    step, table, row = gg.compile(write, donate=0), gg.tensor(TABLE), gg.tensor([[7.0] * 3])
    view, pending, copy = table[1], table + 1, gg.tensor(table)
    step(table, row)
    for use in (table.numpy, view.numpy, pending.numpy, (table * 2).numpy, lambda: step(table, row)):
        with pytest.raises(gg.ArgumentError, match="donated"):
            use()
    assert_array_equal(copy, TABLE)


def test_a_dynamic_axis_is_traced_once(device):
    def center(x):
        return x - gg.sum(x) / x.shape[0], gg.concat([x, x]), x.shape

    step, calls = counted(center, dynamic={0: {0: ROWS}})
    for rows in (4, 1, 0, 2):
        x = TABLE[:rows]
        centered, doubled, shape = step(gg.tensor(x, device=device))
        np.testing.assert_allclose(centered, x - x.sum() / max(rows, 1), rtol=1e-6)
        assert_array_equal(doubled, np.concatenate([x, x]), strict=True)
        assert shape == x.shape
    assert len(calls) == 1


def test_a_dynamic_axis_that_is_empty_launches_nothing():
    device = Counting()
    step = gg.compile(lambda x: gg.rms_norm(x, 1e-5), dynamic={"x": {0: ROWS}})
    assert (step(device.tensor(TABLE[:0])).shape, device.launches) == ((0, 3), 0)


@pytest.mark.parametrize(
    "function",
    [
        gg.get_rows,
        lambda table, ids: gg.set_rows(
            table, gg.tensor(np.ones((1, 4096), np.float32), device=ids._ref.node.device), ids
        ),
    ],
)
def test_an_index_into_a_table_that_turns_out_empty_is_an_error(function):
    device = Counting()
    step = gg.compile(function, dynamic={0: {0: ROWS}})
    with pytest.raises(gg.RangeError):
        step(device.tensor(np.ones((0, 4096))), device.tensor([0], "i32"))


@pytest.mark.parametrize(
    ("function", "shapes", "words"),
    [
        (gg.add, [(9, 3), (9, 3)], "over the bound of 8"),
        (gg.add, [(2, 3), (4, 3)], "rows is 2 in one place and 4"),
        (lambda a, b: a[1:], [(2, 3)] * 2, "varying"),
        (lambda a, b: len(a), [(2, 3)] * 2, "varying"),
        (lambda a, b: gg.swiglu(a), [(2,)] * 2, "varying"),
        (lambda a, b: a.reshape(a.shape[0] + -1, 3), [(2, 3)] * 2, "varying"),
    ],
)
def test_what_a_dynamic_axis_cannot_do(function, shapes, words):
    step = gg.compile(function, dynamic={0: {0: ROWS}, 1: {0: ROWS}})
    with pytest.raises(gg.ShapeError, match=words):
        step(*(gg.tensor(np.ones(shape), "f32") for shape in shapes))


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: gg.compile(3), "function"),
        (lambda: gg.compile(gg.neg, donate=1), "no argument 1"),
        (lambda: gg.compile(lambda *xs: xs, donate=-1), "no argument -1"),
        (lambda: gg.compile(gg.neg, donate=["y"]), "no argument 'y'"),
        (lambda: gg.compile(gg.neg, dynamic={0: ROWS}), "dynamic"),
        (lambda: gg.compile(gg.neg, dynamic={0: {0: ROWS * 2}}), "dynamic"),
        (lambda: gg.compile(gg.neg, dynamic={0: {2: ROWS}})(gg.tensor(TABLE)), "no axis 2"),
        (lambda: gg.compile(gg.neg)(TABLE), "use gg.tensor"),
        (lambda: gg.compile(float)(gg.tensor(1.0)), "while it is traced"),
        (lambda: gg.dim("rows", 0), "positive"),
    ],
)
def test_misuse_is_named(act, words):
    with pytest.raises(gg.Error, match=words):
        act()


def test_a_traced_tensor_that_escapes_has_no_value():
    escaped = []
    gg.compile(escaped.append)(gg.tensor(1.0))
    for use in (escaped[0].numpy, lambda: gg.compile(lambda x: x + escaped[0])(gg.tensor(1.0))):
        with pytest.raises(gg.ArgumentError, match="trac"):
            use()


def test_nested_calls_become_one_program():
    device = Counting()
    double, one = gg.compile(lambda x: x * 2), device.tensor(1)
    step = gg.compile(lambda x: double(x) + gg.compile(lambda y: y + x)(one))
    assert_array_equal(step(device.tensor(TABLE)), 3 * TABLE + 1)
    assert device.launches == 1


def test_results_may_lie_on_different_devices():
    first, second = Counting(), Counting()
    step = gg.compile(lambda a, b, row: (a + 1, write(b, row)), donate=1)
    a, b = step(first.tensor(TABLE), second.tensor(TABLE), second.tensor([[7] * 3]))
    assert_array_equal(a, TABLE + 1)
    assert_array_equal(b, written(TABLE, 7))
    assert (first.launches, second.launches, second.copies) == (1, 1, 0)


def test_a_quantized_argument_works_before_and_after_it_is_repacked():
    w, x = gg.tensor(np.arange(5 * 32).reshape(5, 32), "q8_0"), gg.tensor(np.ones((2, 32), np.float32))
    step, expected = gg.compile(gg.mul_mat), x.numpy() @ w.numpy().T
    for product in (step, gg.mul_mat, step):
        np.testing.assert_allclose(product(w, x), expected, rtol=1e-5)


def test_threads_share_a_function_and_lazy_tensors():
    shared = gg.tensor(TABLE) * 2
    step, start = gg.compile(lambda x: gg.sum_rows(x + shared) + x), threading.Barrier(4)

    def work(number):
        start.wait()
        for turn in range(40):
            x = TABLE + 100 * number + turn
            assert_array_equal(step(gg.tensor(x)), (x + 2 * TABLE).sum(-1, keepdims=True) + x)
            assert_array_equal(shared + x, 2 * TABLE + x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_changing_numbers_share_one_program(device):
    def update(w, m, v, step, options):
        rate = options["rate"] * min(step / 4, 1)
        w, m, v = gg.opt_step_adamw(w, w * options["rate"], m, v, step, alpha=rate)
        return w, m, v, rate

    compiled, calls = counted(update)
    state = eager = [gg.tensor(each, device=device) for each in (TABLE + 1, 0 * TABLE, 0 * TABLE)]
    for step in range(1, 30):
        options = {"rate": np.float64(0.1 * 0.9**step)}
        (*state, rate), (*eager, wanted) = compiled(*state, step, options), update(*eager, step, options)
        assert (state[0].tobytes(), rate, type(rate)) == (eager[0].tobytes(), wanted, np.float64)
    assert len(calls) == 4  # two values as constants, then one program for each outcome of `min`


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * n if n % 3 else -x,
        lambda x, n: x[: n % 4] + 1,
        lambda x, n: x * math.cos(n),
        lambda x, n: x * float(np.sqrt(n)) + len(f"{n}"),
        lambda x, n: x + (n & 5) + [1, 2, 3][n % 3],
        lambda x, n: x.astype("f16") * (n / 7) if isinstance(n, int) else x,
        lambda x, n: x.astype("f64") * (n / 7),
        lambda x, n: x.astype("i32") * n,
        lambda x, n: x + gg.tensor(TABLE) * (1 / (n + 1)),
        lambda x, n: x + (gg.tensor(1.0) * n).item(),
        lambda x, n: gg.map_custom(lambda v: v * (n / 2) + n, x),
        lambda x, n: gg.clamp(gg.rms_norm(x, n * 1e-3), -1, n / 10),
        lambda x, n: x > n,
    ],
)
def test_a_changing_number_gives_what_the_function_does(function):
    compiled, x = gg.compile(function), gg.tensor(TABLE)
    for n in [*range(8), 12, 3, 6]:
        assert compiled(x, n).tobytes() == function(x, n).tobytes()


def test_programs_for_numbers_that_never_return_are_let_go():
    compiled, x = gg.compile(lambda x, n: x * math.cos(n)), gg.tensor(TABLE)
    programs = [weakref.ref(compiled._prepare((x, n), {}).trace.program) for n in range(60)]
    gc.collect()
    assert sum(each() is not None for each in programs) == 16

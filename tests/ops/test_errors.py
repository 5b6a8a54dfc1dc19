import inspect
import re

import numpy as np
import pytest
from support.counting import Counting

import ggjit as gg
from ggjit import ArgumentError, DTypeError, RangeError, ShapeError


def ones(*shape, dtype="f32"):
    return gg.tensor(np.ones(shape), dtype)


ERRORS = [
    (lambda: gg.tensor([1], "q9"), DTypeError, "'q9'"),
    (lambda: gg.tensor([1j]), DTypeError, "complex128"),
    (lambda: gg.tensor("text"), DTypeError, "<U4"),
    (lambda: gg.tensor(None), DTypeError, "object"),
    (lambda: gg.tensor([[1], [1, 2]]), ShapeError, "list"),
    (lambda: gg.tensor([128], "i8"), RangeError, "i8 cannot hold"),
    (lambda: gg.tensor([np.nan], "i32"), RangeError, "nan"),
    (lambda: gg.tensor(np.array([2**63], np.uint64)), RangeError, "i64 cannot hold"),
    (lambda: gg.tensor(np.broadcast_to(0.0, (1 << 25, 1 << 25))), gg.OutOfMemoryError, "no room"),
    (lambda: gg.tensor([1], device="tpu"), gg.DeviceError, "'tpu'"),
    (lambda: ones(*[1] * 7), ShapeError, "up to 6"),
    (lambda: ones(2, 33, dtype="q4_0"), ShapeError, "blocks of 32"),
    (lambda: ones(dtype="q4_0"), ShapeError, "blocks of 32"),
    (lambda: gg.from_bytes(bytes(17), "q4_0", (32,)), ShapeError, "takes 18 bytes, not 17"),
    (lambda: gg.from_bytes("text", "i8", 4), DTypeError, "str"),
    (lambda: gg.from_bytes(b"", "i8", (0, 2**70)), ShapeError, "too many"),
    (lambda: gg.from_bytes(b"x", "i8", (gg.dim("n", 1),)), ShapeError, "varying"),
    (lambda: ones(2, 32, dtype="q8_0").T.tobytes(), ShapeError, "cuts through"),
    (lambda: np.from_dlpack(ones(2, dtype="f8_e4m3")), DTypeError, "f8_e4m3"),
    (lambda: np.asarray(ones(2), copy=False), ArgumentError, "copy"),
    (lambda: bool(ones(2)), ShapeError, "(2,)"),
    (lambda: ones(2, 3).reshape(4, -1), ShapeError, "(2, 3) to (4, -1)"),
    (lambda: ones(2, 3).reshape(-1, -1), ShapeError, "(-1, -1)"),
    (lambda: ones(0).reshape(0, -1), ShapeError, "(0, -1)"),
    (lambda: ones(2, 3).reshape(2.0, 3), DTypeError, "2.0"),
    (lambda: ones(2, 3).permute(0, 0), ShapeError, "(0, 0)"),
    (lambda: ones(2, 3).permute(0, 2), RangeError, "no axis 2"),
    (lambda: gg.permute(ones(2, 3), None), DTypeError, "None"),
    (lambda: ones(2, 3)[2], RangeError, "index 2"),
    (lambda: ones(2, 3)[0, 0, 0], RangeError, "too many"),
    (lambda: ones(2, 3)[::0], ArgumentError, "step"),
    (lambda: ones(2, 3)[0.5:], DTypeError, "0.5"),
    (lambda: ones(2, 3)[np.arange(2) :], DTypeError, "integer"),
    (lambda: ones(2, 3)[[0, 2]], RangeError, "index 2 is out of range for an axis of size 2"),
    (lambda: ones(2, 3)[:, gg.tensor([-4])].numpy(), RangeError, "index -4"),
    (lambda: ones(2, 3)[gg.tensor([0]), gg.tensor([3])].numpy(), RangeError, "index 3"),
    (lambda: ones(2, 3)[[True]], RangeError, "mask of shape (1,)"),
    (lambda: ones(2, 3)[np.array(0.0)], ArgumentError, "float64"),
    (lambda: gg.compile(lambda x: x[x > 0])(ones(2)), ShapeError, "gg.where"),
    (lambda: gg.compile(lambda x: x + gg.randn(2))(ones(2)), gg.UnsupportedError, "draw once"),
    (lambda: ones(2, 3).max(dim=1), DTypeError, "not torch's"),
    (lambda: ones(2, 3).transpose(-2, -1), ArgumentError, ".mT"),
    (lambda: ones(2, 3).sum((0, -2)), ArgumentError, "twice"),
    (lambda: ones(2, 0).max(1), ShapeError, "empty axis"),
    (lambda: ones(2) & ones(2), DTypeError, "bitwise"),
    (lambda: ones(2, dtype="i32") ** -1, ArgumentError, "negative powers"),
    (lambda: gg.split(ones(5), 2), ShapeError, "equal parts"),
    (lambda: gg.set_num_threads(0), ArgumentError, "threads"),
    (lambda: ones(2, 3) + ones(2), ShapeError, "(2, 3) and (2,)"),
    (lambda: ones(2) + "text", DTypeError, "<U4"),
    (lambda: ones(2) * 10**400, RangeError, "too large"),
    (lambda: ones(2, dtype="i8") + 128, RangeError, "i8 cannot hold 128"),
    (lambda: ones(2, dtype="i64") + 2**63, RangeError, "i64 cannot hold"),
    (lambda: ones(2) + Counting().tensor([1]), ArgumentError, ".to(device)"),
    (lambda: gg.repeat(ones(2, 3), (4, 4)), ShapeError, "(2, 3) does not divide shape (4, 4)"),
    (lambda: gg.repeat(ones(2, 3), (6,)), ShapeError, "(2, 3) does not divide shape (6,)"),
    (lambda: gg.repeat(ones(2), (-2,)), ShapeError, "negative"),
    (lambda: gg.repeat(ones(1), (1 << 50,)).numpy(), gg.OutOfMemoryError, "no room"),
    (lambda: gg.repeat_4d(ones(0, 3), 3, 2, 1, 1), ShapeError, "(0, 3) does not divide shape (1, 1, 2, 3)"),
    (lambda: gg.concat([]), ArgumentError, "at least one"),
    (lambda: gg.concat([ones(32), ones(32, dtype="q8_0")]), DTypeError, "f32 and q8_0"),
    (lambda: gg.concat([ones(2, 3), ones(2, 4)]), ShapeError, "(2, 3) and (2, 4)"),
    (lambda: gg.concat([ones(2), ones(2)], 1), RangeError, "no axis 1"),
    (lambda: gg.concat([ones(2), Counting().tensor([])]), ArgumentError, ".to(device)"),
    (lambda: gg.concat([ones(2, 32, dtype="q8_0")[:, :16]] * 2, 1), ShapeError, "cuts through"),
    (lambda: gg.get_rows(ones(2, 3), ones(1)), DTypeError, "integer"),
    (lambda: gg.get_rows(ones(0, 3), gg.tensor([0])), RangeError, "(0, 3)"),
    (lambda: gg.get_rows(ones(2, 3), gg.tensor([5])).numpy(), RangeError, "index 5 is out of range for 2 rows"),
    (lambda: gg.set_rows(ones(2, 3), ones(1, 4), gg.tensor([0])), ShapeError, "(1, 4)"),
    (lambda: gg.mul_mat(ones(2, 3), ones(2, 4)), ShapeError, "(2, 3) and (2, 4)"),
    (lambda: gg.mul_mat(ones(2, 1, 3), ones(3, 1, 3)), ShapeError, "do not divide"),
    (lambda: gg.soft_max(ones(3), ones(2, 3)), ShapeError, "(2, 3)"),
    (lambda: gg.rms_norm(ones(3), "small"), DTypeError, "eps"),
    (lambda: gg.swiglu(ones(2, 3)), ShapeError, "odd"),
    (lambda: gg.geglu(ones(2, 3), ones(3)), ShapeError, "(3,)"),
    (lambda: gg.reglu(ones(2), ones(2), swapped=True), ArgumentError, "swapped"),
    (lambda: gg.swiglu_oai(ones(2), limit=-1), ArgumentError, "limit"),
    (lambda: gg.rope(ones(2, 1, 4), gg.tensor([0])), ShapeError, "(1,)"),
    (lambda: gg.rope(ones(1, 1, 4), gg.tensor([0]), n_dims=3), ShapeError, "even"),
    (lambda: gg.rope(ones(1, 1, 4), gg.tensor([0]), mode="yarn"), ArgumentError, "'yarn'"),
    (lambda: gg.conv_1d(ones(4, 2, 3), ones(1, 3, 9)), ShapeError, "(4, 2, 3) does not fit input (1, 3, 9)"),
    (lambda: gg.conv_1d(ones(3, 2, 3), ones(1, 4, 9), groups=2), ShapeError, "2 group"),
    (lambda: gg.conv_1d(ones(1, 1, 3), ones(1, 1, 9), groups=0), ArgumentError, "group"),
    (lambda: gg.conv_1d(ones(1, 1, 3), ones(1, 1, 4), dilation=2), ShapeError, "does not fit sizes (4,)"),
    (lambda: gg.conv_1d(ones(1, 1, 3), ones(1, 1, 9), stride=0), ArgumentError, "stride"),
    (lambda: gg.conv_1d(ones(1, 1, 3), ones(1, 1, 9), padding=2**40), ArgumentError, "padding"),
    (lambda: gg.conv_1d(ones(1, 1, 3), ones(1, 1, 9), padding="same"), DTypeError, "'same'"),
    (lambda: gg.conv_2d(ones(1, 1, 3, 3), ones(1, 1, 9, 9), stride=(1, 1, 1)), ArgumentError, "stride"),
    (lambda: gg.conv_2d(ones(1, 1, 3), ones(1, 1, 9)), ShapeError, "4 axes"),
    (lambda: gg.conv_1d_dw(ones(4, 2, 3), ones(1, 4, 9)), ShapeError, "one input channel"),
    (lambda: gg.im2col(ones(1, 2, 3), ones(1, 4, 9)), ShapeError, "channels"),
    (lambda: gg.im2col(ones(1, 1, 3), ones(1, 1, 9), dtype="i8"), DTypeError, "i8"),
]


@pytest.mark.parametrize(("act", "error", "words"), ERRORS, ids=[words for _, _, words in ERRORS])
def test_bad_input_is_named(act, error, words):
    with pytest.raises(error, match=re.escape(words)):
        act()


@pytest.mark.filterwarnings(r"ignore:gg\.\w+ with no axis")  # which is one of the calls that it tries
def test_no_argument_makes_an_op_fail_with_a_foreign_error():
    tensors = [
        ones(*shape)
        for shape in ((), (0,), (4,), (2, 4), (0, 4), (2, 0), (2, 2, 4), (2, 2, 0), (0, 0, 4), (2, 1, 2, 2))
    ]
    tensors += [ones(2, dtype="i32"), ones(0, dtype="i32"), ones(2, 32, dtype="q4_0"), ones(2, 32, dtype="q4_0").T]
    others = [
        None,
        0,
        1,
        -1,
        2.5,
        10**400,
        float("nan"),
        "text",
        (),
        (2, 4),
        [tensors[3]] * 2,
        np.ones(4),
        gg.dim("n", 4),
    ]
    functions = [
        getattr(gg, name)
        for name in gg.__all__
        if name in gg.ops.__all__ and name not in ("Tensor", "Program", "compile", "strict", "set_num_threads")
    ]
    rng, accepted = np.random.default_rng(0), 0
    reading = [gg.tensor, gg.nonzero, *(getattr(gg, name) for name in gg.__all__ if name.startswith("unique"))]
    for function in dict.fromkeys(functions):
        function = inspect.unwrap(function)
        most = function.__code__.co_argcount
        for _ in range(400):
            count = rng.integers(most - len(function.__defaults__ or ()), most + 1)
            pools = [tensors if rng.random() < (0.85 if position < 2 else 0.3) else others for position in range(count)]
            arguments = [pool[rng.integers(len(pool))] for pool in pools]
            if function in reading and isinstance(arguments[0], gg.Tensor):
                continue  # it would compute
            try:
                accepted += isinstance(function(*arguments), gg.Tensor)
            except gg.Error:
                pass
            except Exception as error:
                raise AssertionError(f"{function.__name__}{tuple(arguments)}") from error
    assert accepted > 1000

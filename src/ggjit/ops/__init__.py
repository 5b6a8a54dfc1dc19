"""`Tensor` and the ops, a file for each family."""

from ggjit.ops import creation, moves, products, views
from ggjit.ops.activations import exp, sigmoid, silu, swiglu
from ggjit.ops.arithmetic import add, div, mul, neg, scale, sub
from ggjit.ops.attention import rope
from ggjit.ops.compiled import compile
from ggjit.ops.core import Tensor
from ggjit.ops.creation import from_bytes, from_mapping, tensor
from ggjit.ops.moves import concat, cont, get_rows, repeat, repeat_4d, set_rows
from ggjit.ops.products import mul_mat
from ggjit.ops.reductions import l2_norm, rms_norm, soft_max, sum, sum_rows
from ggjit.ops.views import permute, reshape, transpose

__all__ = [
    "Tensor",
    "add",
    "compile",
    "concat",
    "cont",
    "creation",
    "div",
    "exp",
    "from_bytes",
    "from_mapping",
    "get_rows",
    "l2_norm",
    "moves",
    "mul",
    "mul_mat",
    "neg",
    "permute",
    "products",
    "repeat",
    "repeat_4d",
    "reshape",
    "rms_norm",
    "rope",
    "scale",
    "set_rows",
    "sigmoid",
    "silu",
    "soft_max",
    "sub",
    "sum",
    "sum_rows",
    "swiglu",
    "tensor",
    "transpose",
    "views",
]

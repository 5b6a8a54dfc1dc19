"""`Tensor` and the ops, a file for each family."""

from ggjit.ops import creation, define, moves, products, views
from ggjit.ops.activations import (
    exp,
    geglu,
    geglu_erf,
    geglu_quick,
    reglu,
    sigmoid,
    silu,
    swiglu,
    swiglu_clamp,
    swiglu_oai,
)
from ggjit.ops.arithmetic import add, div, mul, neg, scale, sub
from ggjit.ops.attention import rope
from ggjit.ops.compiled import compile
from ggjit.ops.convolution import conv_1d, conv_1d_dw, conv_1d_grouped, conv_2d, conv_2d_dw, conv_3d, im2col, im2col_3d
from ggjit.ops.core import Tensor
from ggjit.ops.creation import from_bytes, from_mapping, tensor
from ggjit.ops.gradients import grad
from ggjit.ops.inspection import Program
from ggjit.ops.moves import concat, cont, get_rows, repeat, repeat_4d, set_rows
from ggjit.ops.products import mul_mat, mul_mat_id, out_prod
from ggjit.ops.reductions import l2_norm, rms_norm, soft_max, sum, sum_rows
from ggjit.ops.views import permute, reshape, transpose

__all__ = [
    "Program",
    "Tensor",
    "add",
    "compile",
    "concat",
    "cont",
    "conv_1d",
    "conv_1d_dw",
    "conv_1d_grouped",
    "conv_2d",
    "conv_2d_dw",
    "conv_3d",
    "creation",
    "define",
    "div",
    "exp",
    "from_bytes",
    "from_mapping",
    "geglu",
    "geglu_erf",
    "geglu_quick",
    "get_rows",
    "grad",
    "im2col",
    "im2col_3d",
    "l2_norm",
    "moves",
    "mul",
    "mul_mat",
    "mul_mat_id",
    "neg",
    "out_prod",
    "permute",
    "products",
    "reglu",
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
    "swiglu_clamp",
    "swiglu_oai",
    "tensor",
    "transpose",
    "views",
]

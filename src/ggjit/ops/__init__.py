"""`Tensor` and the ops, a file for each family."""

# ruff: noqa: F405

import importlib
from typing import TYPE_CHECKING

from ggjit.ops import copies, core, matmul, views
from ggjit.ops.activations import (
    elu,
    gelu,
    gelu_erf,
    gelu_quick,
    hardsigmoid,
    hardswish,
    leaky_relu,
    relu,
    sigmoid,
    silu,
    softplus,
    tanh,
    xielu,
)
from ggjit.ops.arithmetic import add, add_id, div, mul, neg, scale, sub
from ggjit.ops.copies import concat, cont, dup, repeat, repeat_4d
from ggjit.ops.core.creation import from_bytes, from_mapping, tensor
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.gated import geglu, geglu_erf, geglu_quick, reglu, swiglu, swiglu_clamp, swiglu_oai
from ggjit.ops.matmul import mul_mat, mul_mat_id, out_prod
from ggjit.ops.norms import group_norm, l2_norm, norm, rms_norm, soft_max
from ggjit.ops.reductions import count_equal, cumsum, mean, sum, sum_rows
from ggjit.ops.rotary import rope
from ggjit.ops.rows import get_rows, set_rows
from ggjit.ops.unary import abs, ceil, clamp, cos, exp, expm1, floor, log, round, sgn, sin, sqr, sqrt, step, trunc
from ggjit.ops.views import permute, reshape, transpose

if TYPE_CHECKING:
    from ggjit.ops.lazy_ops import *  # noqa: F403
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module("ggjit.ops.lazy_ops"), name)
        return globals()[name]


__all__ = [
    "Program",
    "Tensor",
    "abs",
    "acc",
    "add",
    "add_id",
    "add_rel_pos",
    "arange",
    "argmax",
    "argsort",
    "ceil",
    "clamp",
    "col2im_1d",
    "compile",
    "concat",
    "cont",
    "conv_1d",
    "conv_1d_dw",
    "conv_1d_grouped",
    "conv_2d",
    "conv_2d_dw",
    "conv_3d",
    "conv_transpose_1d",
    "conv_transpose_2d",
    "copies",
    "core",
    "cos",
    "count_equal",
    "cpy",
    "cross_entropy_loss",
    "cumsum",
    "custom",
    "diag",
    "div",
    "dsv4_hc_comb",
    "dsv4_hc_post",
    "dsv4_hc_pre",
    "dup",
    "elu",
    "exp",
    "expm1",
    "fill",
    "flash_attn_ext",
    "floor",
    "from_bytes",
    "from_mapping",
    "gated_delta_net",
    "gated_linear_attn",
    "geglu",
    "geglu_erf",
    "geglu_quick",
    "gelu",
    "gelu_erf",
    "gelu_quick",
    "get_rel_pos",
    "get_rows",
    "grad",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "im2col",
    "im2col_3d",
    "l2_norm",
    "leaky_relu",
    "lightning_indexer",
    "log",
    "map_custom",
    "matmul",
    "mean",
    "mul",
    "mul_mat",
    "mul_mat_id",
    "neg",
    "norm",
    "opt_step_adamw",
    "opt_step_sgd",
    "out_prod",
    "pad",
    "pad_reflect_1d",
    "permute",
    "pool_1d",
    "pool_2d",
    "reglu",
    "relu",
    "repeat",
    "repeat_4d",
    "reshape",
    "rms_norm",
    "roll",
    "rope",
    "round",
    "rwkv_wkv6",
    "rwkv_wkv7",
    "scale",
    "set",
    "set_rows",
    "sgn",
    "sigmoid",
    "silu",
    "sin",
    "soft_max",
    "softplus",
    "solve_tri",
    "sqr",
    "sqrt",
    "ssm_conv",
    "ssm_scan",
    "step",
    "sub",
    "sum",
    "sum_rows",
    "swiglu",
    "swiglu_clamp",
    "swiglu_oai",
    "tanh",
    "tensor",
    "timestep_embedding",
    "top_k",
    "top_k_mask",
    "transpose",
    "tri",
    "trunc",
    "upscale",
    "view",
    "views",
    "win_part",
    "win_unpart",
    "xielu",
]

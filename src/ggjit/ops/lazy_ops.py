"""The families of ops that a plain transformer does not use. `ggjit.ops` imports them when one is first asked for."""

from ggjit.ops.attention import flash_attn_ext
from ggjit.ops.convolution import (
    col2im_1d,
    conv_1d,
    conv_1d_dw,
    conv_1d_grouped,
    conv_2d,
    conv_2d_dw,
    conv_3d,
    conv_transpose_1d,
    conv_transpose_2d,
    im2col,
    im2col_3d,
)
from ggjit.ops.core.autograd import grad
from ggjit.ops.core.compiled import compile
from ggjit.ops.core.custom import custom, map_custom
from ggjit.ops.core.inspection import Program
from ggjit.ops.hyperconnections import dsv4_hc_comb, dsv4_hc_post, dsv4_hc_pre
from ggjit.ops.images import pool_1d, pool_2d, upscale
from ggjit.ops.indexer import lightning_indexer
from ggjit.ops.padding import pad, pad_reflect_1d, roll, win_part, win_unpart
from ggjit.ops.patterns import arange, diag, fill, tri
from ggjit.ops.positions import add_rel_pos, get_rel_pos, timestep_embedding
from ggjit.ops.recurrences import gated_delta_net, gated_linear_attn, rwkv_wkv6, rwkv_wkv7, ssm_conv, ssm_scan
from ggjit.ops.regions import acc, cpy, set, view
from ggjit.ops.sorting import argmax, argsort, top_k, top_k_mask
from ggjit.ops.training import cross_entropy_loss, opt_step_adamw, opt_step_sgd
from ggjit.ops.triangular import solve_tri

__all__ = [
    "Program",
    "acc",
    "add_rel_pos",
    "arange",
    "argmax",
    "argsort",
    "col2im_1d",
    "compile",
    "conv_1d",
    "conv_1d_dw",
    "conv_1d_grouped",
    "conv_2d",
    "conv_2d_dw",
    "conv_3d",
    "conv_transpose_1d",
    "conv_transpose_2d",
    "cpy",
    "cross_entropy_loss",
    "custom",
    "diag",
    "dsv4_hc_comb",
    "dsv4_hc_post",
    "dsv4_hc_pre",
    "fill",
    "flash_attn_ext",
    "gated_delta_net",
    "gated_linear_attn",
    "get_rel_pos",
    "grad",
    "im2col",
    "im2col_3d",
    "lightning_indexer",
    "map_custom",
    "opt_step_adamw",
    "opt_step_sgd",
    "pad",
    "pad_reflect_1d",
    "pool_1d",
    "pool_2d",
    "roll",
    "rwkv_wkv6",
    "rwkv_wkv7",
    "set",
    "solve_tri",
    "ssm_conv",
    "ssm_scan",
    "timestep_embedding",
    "top_k",
    "top_k_mask",
    "tri",
    "upscale",
    "view",
    "win_part",
    "win_unpart",
]

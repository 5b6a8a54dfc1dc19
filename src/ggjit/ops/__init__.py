"""The ops, a file for each family. `core/` has `Tensor`, the means of defining an op, `compile` and `grad`.

One line here or in lazy_ops.py makes an op public, as `gg.name`. Ops that most models use are here. The rest are in
lazy_ops.py, so that `import ggjit` does not wait for them. `name as name` tells type checkers that it is exported.
"""

import importlib.util
from typing import TYPE_CHECKING

from ggjit.ops.activations import elu as elu
from ggjit.ops.activations import gelu as gelu
from ggjit.ops.activations import gelu_erf as gelu_erf
from ggjit.ops.activations import gelu_quick as gelu_quick
from ggjit.ops.activations import hardsigmoid as hardsigmoid
from ggjit.ops.activations import hardswish as hardswish
from ggjit.ops.activations import leaky_relu as leaky_relu
from ggjit.ops.activations import relu as relu
from ggjit.ops.activations import sigmoid as sigmoid
from ggjit.ops.activations import silu as silu
from ggjit.ops.activations import softplus as softplus
from ggjit.ops.activations import tanh as tanh
from ggjit.ops.activations import xielu as xielu
from ggjit.ops.arithmetic import add as add
from ggjit.ops.arithmetic import add_id as add_id
from ggjit.ops.arithmetic import div as div
from ggjit.ops.arithmetic import mul as mul
from ggjit.ops.arithmetic import neg as neg
from ggjit.ops.arithmetic import scale as scale
from ggjit.ops.arithmetic import sub as sub
from ggjit.ops.comparisons import equal as equal
from ggjit.ops.comparisons import greater as greater
from ggjit.ops.comparisons import greater_equal as greater_equal
from ggjit.ops.comparisons import less as less
from ggjit.ops.comparisons import less_equal as less_equal
from ggjit.ops.comparisons import not_equal as not_equal
from ggjit.ops.copies import concat as concat
from ggjit.ops.copies import cont as cont
from ggjit.ops.copies import dup as dup
from ggjit.ops.copies import repeat as repeat
from ggjit.ops.copies import repeat_4d as repeat_4d
from ggjit.ops.core.cpu_fallback import strict as strict
from ggjit.ops.core.creation import from_bytes as from_bytes
from ggjit.ops.core.creation import tensor as tensor
from ggjit.ops.core.tensor import Tensor as Tensor
from ggjit.ops.glu import geglu as geglu
from ggjit.ops.glu import geglu_erf as geglu_erf
from ggjit.ops.glu import geglu_quick as geglu_quick
from ggjit.ops.glu import reglu as reglu
from ggjit.ops.glu import swiglu as swiglu
from ggjit.ops.glu import swiglu_clamp as swiglu_clamp
from ggjit.ops.glu import swiglu_oai as swiglu_oai
from ggjit.ops.matmul import mul_mat as mul_mat
from ggjit.ops.matmul import mul_mat_id as mul_mat_id
from ggjit.ops.matmul import out_prod as out_prod
from ggjit.ops.norms import group_norm as group_norm
from ggjit.ops.norms import l2_norm as l2_norm
from ggjit.ops.norms import norm as norm
from ggjit.ops.norms import rms_norm as rms_norm
from ggjit.ops.norms import soft_max as soft_max
from ggjit.ops.reductions import count_equal as count_equal
from ggjit.ops.reductions import cumsum as cumsum
from ggjit.ops.reductions import mean as mean
from ggjit.ops.reductions import sum as sum
from ggjit.ops.reductions import sum_rows as sum_rows
from ggjit.ops.rotary import rope as rope
from ggjit.ops.rows import get_rows as get_rows
from ggjit.ops.rows import set_rows as set_rows
from ggjit.ops.unary import abs as abs
from ggjit.ops.unary import ceil as ceil
from ggjit.ops.unary import clamp as clamp
from ggjit.ops.unary import cos as cos
from ggjit.ops.unary import exp as exp
from ggjit.ops.unary import expm1 as expm1
from ggjit.ops.unary import floor as floor
from ggjit.ops.unary import log as log
from ggjit.ops.unary import round as round
from ggjit.ops.unary import sgn as sgn
from ggjit.ops.unary import sin as sin
from ggjit.ops.unary import sqr as sqr
from ggjit.ops.unary import sqrt as sqrt
from ggjit.ops.unary import step as step
from ggjit.ops.unary import trunc as trunc
from ggjit.ops.views import permute as permute
from ggjit.ops.views import reshape as reshape
from ggjit.ops.views import transpose as transpose

if TYPE_CHECKING:
    from ggjit.ops.lazy_ops import *  # noqa: F403
else:

    def __getattr__(name):
        # `from ggjit.ops import sorting` asks here before it imports that file, and must not import all the others.
        may_be_op = name.isidentifier() and name[0] != "_" and not importlib.util.find_spec(f"{__name__}.{name}")
        if may_be_op or name == "__all__":
            names = vars(importlib.import_module("ggjit.ops.lazy_ops")) | globals()
            public = {key: value for key, value in names.items() if callable(value) and key[0] != "_"}
            globals().update(public, __all__=sorted(public))
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

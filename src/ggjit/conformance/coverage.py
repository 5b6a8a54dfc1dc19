"""The list of ggml's ops, and which of them ggjit supports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ggjit.conformance.cases import select
from ggjit.conformance.sweep import Outcome

FAMILIES = {
    "Views and copies": "reshape view permute transpose cont dup cpy set acc repeat repeat_4d concat pad "
    "pad_reflect_1d roll get_rows set_rows diag tri fill arange win_part win_unpart",
    "Arithmetic": "add add_id sub mul div scale clamp sqr sqrt log sin cos",
    "Unary": "abs sgn neg step tanh elu relu leaky_relu sigmoid gelu gelu_quick gelu_erf silu hardswish hardsigmoid "
    "exp expm1 softplus xielu floor ceil round trunc",
    "GLU": "reglu geglu geglu_erf geglu_quick swiglu swiglu_oai swiglu_clamp",
    "Reductions and sorting": "sum sum_rows mean cumsum argmax count_equal argsort top_k top_k_mask",
    "Norms": "norm rms_norm group_norm l2_norm soft_max",
    "Matrix multiplication": "mul_mat mul_mat_id out_prod solve_tri",
    "Attention": "rope flash_attn_ext get_rel_pos add_rel_pos timestep_embedding lightning_indexer dsv4_hc_pre "
    "dsv4_hc_comb dsv4_hc_post",
    "Recurrences": "ssm_conv ssm_scan gated_delta_net gated_linear_attn rwkv_wkv6 rwkv_wkv7",
    "Convolution and images": "im2col im2col_3d col2im_1d conv_1d conv_1d_dw conv_1d_grouped conv_2d conv_2d_dw "
    "conv_3d conv_transpose_1d conv_transpose_2d pool_1d pool_2d upscale",
    "Training": "cross_entropy_loss opt_step_adamw opt_step_sgd repeat_back get_rows_back silu_back sigmoid_back "
    "rms_norm_back soft_max_back rope_back im2col_back pool_2d_back flash_attn_back cross_entropy_loss_back",
    "Custom": "map_custom custom",
}


def families() -> dict[str, list[str]]:
    """The rows of docs/ops.md, by heading. An op that ggml lacks needs no entry above: its cases put it in "Other"."""
    rows = {family: names.upper().split() for family, names in FAMILIES.items()}
    others = {case.op for case in select()}.difference(*rows.values())
    return rows | ({"Other": sorted(others)} if others else {})


@dataclass(frozen=True)
class Support:
    status: Literal["full", "partial", "none"]
    failures: int = 0


def support(outcomes: Iterable[Outcome] = ()) -> dict[str, Support]:
    """Each op's state. One with no cases is "none", and a failure among `outcomes` keeps an op from being "full"."""
    present, failed = {case.op for case in select()}, [outcome.case.op for outcome in outcomes if outcome.failure]

    def of(op: str) -> Support:
        if op not in present:
            return Support("none")
        return Support("partial" if op in failed else "full", failed.count(op))

    return {op: of(op) for names in families().values() for op in names}

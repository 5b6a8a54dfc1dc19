"""Chooses each tensor's type for a mix such as Q4_K_M, by the rules of llama.cpp's quantizer.

The tables of architectures hold exceptions, mostly for files that ggjit converts but cannot run. Others need no entry.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ggjit.dtypes import dtype
from ggjit.errors import ArgumentError, DTypeError, quoted

# Each mix, with its number in general.file_type.
FILE_TYPES = {
    "f32": 0, "f16": 1, "bf16": 32, "q8_0": 7, "q4_0": 2, "q4_1": 3, "q5_0": 8, "q5_1": 9,
    "q2_k": 10, "q2_k_s": 21, "q3_k_s": 11, "q3_k_m": 12, "q3_k_l": 13, "q4_k_s": 14, "q4_k_m": 15,
    "q5_k_s": 16, "q5_k_m": 17, "q6_k": 18, "iq4_nl": 25, "iq4_xs": 30, "tq1_0": 36, "tq2_0": 37,
    "q1_0": 40, "q2_0": 41, "mxfp4_moe": 38, "mxfp4": 38, "nvfp4": 39,
    "iq1_s": 24, "iq1_m": 31, "iq2_xxs": 19, "iq2_xs": 20, "iq2_s": 28, "iq2_m": 29,
    "iq3_xxs": 23, "iq3_xs": 22, "iq3_s": 26, "iq3_m": 27,
}  # fmt: skip
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
# Mixes that are not named after the type of most of their tensors.
_BASES = {"iq2_s": "iq2_xs", "iq2_m": "iq2_s", "iq3_xs": "iq3_s", "iq3_m": "iq3_s", "mxfp4_moe": "mxfp4"}
# Types that ruin a model unless an importance matrix guides them.
_NEED_IMPORTANCE = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs")

# For rows that a type's block does not divide: one with blocks of 32 and no fewer bits. The last resort is f16.
_FALLBACKS = {
    **dict.fromkeys(("q1_0", "q2_0", "tq1_0", "tq2_0", "q2_k", "q3_k", "nvfp4"), "q4_0"),
    **dict.fromkeys((*_NEED_IMPORTANCE, "iq3_s", "iq4_xs"), "iq4_nl"),
    **{"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"},
}

# Matrices that keep their type: routers, where a small error picks another expert; those that are not multiplied by;
# and those too small to be worth it.
_UNQUANTIZED = (
    r"_norm\.weight|(ffn_gate_inp|ffn_gate_tid2eid|engram_gate|attn_rel_b|indexer\.[kq]_proj)\.weight"
    r"|^(position_embd|token_types)\.weight|altup|laurel|per_layer_model_proj"
    r"|ssm_conv1d|(shortconv\.conv|conv2d_spatial)\.weight|conv_dw|^a\.(conv1d|gen\.wav\.quant)\."
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)|a\.rvq\.codebook|mm\.a\.code_embd"
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"
_ALSO_UNQUANTIZED = {
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "whisper": r"conv1d",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}
_EIGHT_BITS = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj", "muse-spark": r"ffn_latent|attn_gate\.weight"}
_ROLES = {
    "output": r"^output\.weight$",
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    "values": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "keys": r"attn_k\.weight",
    "queries": r"attn_q\.weight",
    "attn_output": r"attn_output\.weight",
    "up": r"ffn_up",
    "gate": r"ffn_gate",
    "down": r"ffn_down",
}
_LAYERS_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


def mix_named(quant: object) -> str:
    name = str(quant).lower()
    name = ALIASES.get(name, name)
    if name not in FILE_TYPES:
        raise DTypeError(f"ggjit cannot convert a model to {name!r}; it can to {', '.join(FILE_TYPES)}")
    return name


@dataclass(frozen=True)
class Choice:
    dtype: str
    instead_of: str | None = None  # the mix's own choice, if its blocks do not divide the rows


def choose_types(
    mix: str, metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], has_importance: bool = False
) -> dict[str, Choice]:
    """The type of each tensor that the mix converts. The others keep their types."""
    roles = {name: next((role for role in _ROLES if re.search(_ROLES[role], name)), "other") for name in shapes}
    rules = _Rules.of(mix, metadata, Counter(roles.values()), has_importance)
    unquantized = re.compile("|".join(filter(None, (_UNQUANTIZED, _ALSO_UNQUANTIZED.get(rules.architecture)))))
    seen: Counter[str] = Counter()
    choices = {}
    for name in sorted(shapes, key=lambda name: (_layer(name), name)):
        if math.prod(shapes[name][:-1]) == 1 or not name.endswith("weight") or unquantized.search(name):
            continue
        role, columns = roles[name], shapes[name][-1]
        wanted = chosen = rules.type_of(name, role, seen[role], columns)
        seen[role] += 1
        while columns % dtype(chosen).block:
            chosen = _FALLBACKS.get(chosen, "f16")
        if chosen in _NEED_IMPORTANCE and not has_importance:
            raise ArgumentError(
                f"{mix} needs to know which weights matter, since it stores {quoted(name)} as {chosen}; use "
                "`ggjit convert` with --calibrate TEXT_FILE, or with --imatrix and a file from `ggjit imatrix`"
            )
        choices[name] = Choice(chosen, None if chosen == wanted else wanted)
    return choices


def _layer(name: str) -> int:
    found = re.match(r"blk\.(\d{1,9})\.", name)
    return int(found[1]) if found else -1


def _is_sensitive(position: int, count: int) -> bool:
    """The first and last eighths of the layers, and every third one between."""
    return not count // 8 <= position < 7 * count // 8 or (position - count // 8) % 3 == 2


@dataclass(frozen=True)
class _Rules:
    mix: str
    architecture: str
    layers: int
    experts: int
    gqa: int  # query heads for each key head
    roles: Counter[str]
    has_importance: bool

    @classmethod
    def of(cls, mix: str, metadata: Mapping[str, Any], roles: Counter[str], has_importance: bool) -> "_Rules":
        architecture = str(metadata.get("general.architecture"))

        def number(key: str, default: int = 0) -> int:
            value = metadata.get(f"{architecture}.{key}")
            value = value[0] if isinstance(value, list) and value else value  # the first layer's
            return value if isinstance(value, int) else default

        heads = number("attention.head_count")
        key_heads = number("attention.head_count_kv", heads)
        gqa = heads // key_heads if key_heads else 0
        return cls(mix, architecture, number("block_count"), number("expert_count"), gqa, roles, has_importance)

    @property
    def base(self) -> str:
        return _BASES.get(self.mix) or re.sub(r"(?<=_k)_[sml]$", "", self.mix)

    @property
    def is_tiny(self) -> bool:
        return self.mix.startswith(("iq1", "iq2"))

    def type_of(self, name: str, role: str, position: int, columns: int) -> str:
        """`position` counts the tensors of this role that came before."""
        if dtype(self.base).block == 1:
            return self.base
        if self.architecture in _EIGHT_BITS and re.search(_EIGHT_BITS[self.architecture], name):
            return "q8_0"
        if self.mix == "mxfp4_moe":
            return "mxfp4" if re.search(r"_(ch)?exps\.", name) else "q8_0"
        if role == "output" or (role == "embedding" and not self.roles["output"]):
            # No later layer averages out this matrix's error, so it gets at least five bits.
            if self.mix == "q8_0" or self.architecture == "falcon" or columns % 256:
                return "q8_0"
            return "q5_k" if self.is_tiny or self.mix == "iq3_xxs" else "q6_k"
        if role == "embedding" and self.mix in ("tq1_0", "tq2_0", "q2_0"):
            return "q4_k"
        if self.is_tiny:
            return self._in_tiny_mix(role, position)
        if role in ("keys", "values") and self.experts == 8:  # they are a small part of such a model
            return "q8_0"
        layer = _layer(name) if self.experts > 1 else position
        if role == "values":
            return self._values(position)
        if role == "down":
            return self._down(layer)
        if role == "attn_output":
            return self._attn_output()
        inner = role in ("gate", "up") and self.layers // 8 <= layer < 7 * self.layers // 8
        if self.mix == "iq3_xs" and (inner or role in ("queries", "keys")):
            return "iq3_xxs"
        if self.mix == "iq3_xxs":
            return {"embedding": "iq3_s", "queries": "iq2_s", "keys": "iq2_s"}.get(role, self.base)
        return self.base

    def _in_tiny_mix(self, role: str, position: int) -> str:
        larger = self.mix in ("iq2_s", "iq2_m")
        raised = "iq3_s" if larger else "q2_k"
        better = {
            "embedding": raised,
            "values": "q4_k" if self.gqa >= 4 or self.experts >= 4 else raised,
            "down": raised if position < self.layers // 8 else None,
            "attn_output": raised if larger else "iq2_xxs" if self.mix.startswith("iq1") else None,
        }
        if self.experts == 8:
            better |= {"keys": "q4_k", "attn_output": "q5_k"}
        return better.get(role) or self.base

    def _values(self, position: int) -> str:
        small, sensitive = self.gqa >= 4, _is_sensitive(position, self.roles["values"])
        better = {
            "q2_k": "q4_k" if small else "q3_k",
            "q2_k_s": "q4_k" if small else None,
            "q3_k_m": "q5_k" if position < 2 else "q4_k",
            "q3_k_l": "q5_k",
            "q4_k_s": "q5_k" if position < 4 else None,
            **dict.fromkeys(("q4_k_m", "q5_k_m"), "q6_k" if sensitive else None),
            **dict.fromkeys(("iq4_nl", "iq4_xs"), "q5_k" if small else None),
            "iq3_xxs": "q4_k" if small else None if self.has_importance else "iq3_s",
            **dict.fromkeys(("iq3_xs", "iq3_s"), "q4_k" if small else None),
            "iq3_m": "q4_k",
        }
        chosen = better.get(self.mix) or self.base
        is_65b = self.architecture == "llama" and self.gqa == 1
        is_70b = _LAYERS_OF_70B.get(self.architecture) == self.layers and not is_65b
        return "q5_k" if is_70b and chosen in ("q3_k", "q4_k") else chosen

    def _down(self, layer: int) -> str:
        first, early = layer < self.layers // 16, layer < self.layers // 8
        sensitive = _is_sensitive(layer, self.layers)
        better = {
            "q2_k": "q3_k",
            "q2_k_s": "q4_k" if early else None,
            "q3_k_m": "q5_k" if first else "q4_k",
            "q3_k_l": "q5_k",
            "q4_k_s": "q5_k" if early else None,
            **dict.fromkeys(("q4_k_m", "q5_k_m"), "q6_k" if sensitive else None),
            "iq3_xxs": None if self.has_importance else "q4_k" if early else "q3_k",
            "iq3_m": "q4_k" if early or (sensitive and self.experts == 8) else None,
        }
        if early:
            better |= {"q4_0": "q4_1", "q5_0": "q5_1"} if self.has_importance else {"iq4_nl": "q5_k", "iq4_xs": "q5_k"}
        if self.architecture == "falcon":
            better |= {
                "q3_k_m": "q5_k" if first else "q4_k" if sensitive else None,
                "q3_k_l": "q4_k",
                "q4_k_s": None,
                "q4_k_m": "q6_k" if first else "q5_k" if sensitive else None,
            }
        return better.get(self.mix) or self.base

    def _attn_output(self) -> str:
        if self.architecture == "falcon":
            return "q4_k" if self.mix == "q3_k_l" else self.base
        if self.experts == 8:
            raised = ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs")
            return "q5_k" if self.mix in raised or self.mix.startswith("iq3") else self.base
        better = {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k", "iq3_xxs": "iq3_s", "iq3_m": "q4_k"}
        return better.get(self.mix, self.base)

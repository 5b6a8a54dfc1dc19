"""Refuses a GGUF file with keys or tensors that the model did not read, unless they are known to change nothing."""

import fnmatch
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ggjit.errors import UnsupportedError, quoted
from ggjit.weights.mapping import Settings, is_unset_or_near

# llama.cpp's other namespaces that change arithmetic. The rest describe the file, its tokenizer or its sampling.
NAMESPACES = ("prism.", "xielu.", "diffusion.", "lilicorr.")

# Patterns of keys that are harmless whatever they hold, under the reason.
HARMLESS = {
    "a size that the tensors' own shapes give": (
        "vocab_size embedding_length_out *feed_forward_length attention.head_dim attention.head_count* "
        "attention.key_length attention.value_length expert_shared_count leading_dense_block_count dense_*_feat_*"
    ),
    "for a norm that the architecture lacks": "attention.layer_norm_epsilon attention.layer_norm_rms_epsilon",
    "read wherever the kind of RoPE scaling uses it": (
        "rope.scaling.original_context_length rope.scaling.yarn_beta_* rope.scaling.yarn_attn_factor "
        "rope.scaling.yarn_truncate"
    ),
    "an older name, read if the file lacks rope.scaling.factor": "rope.scale_linear",
    "the converter once wrote true for every model, and only GPT-NeoX reads it": "use_parallel_residual",
    "says how the model was trained": "rope.scaling.finetuned",
    "for images and sound; a text has one position in all of RoPE's sections": (
        "vision.* mm.* audio.* image_token_id video_token_id vision_*_token_id n_deepstack_layers deepstack_mapping "
        "rope.dimension_sections rope.section_order rope.mrope_* mrope_sections"
    ),
    "acts only through attention.temperature_scale": "attention.temperature_length",
    "acts only through expert_group_count": "expert_group_used_count",
    "converters copy a config's labels even where there is no classifier": "classifier.*",
}
# The values at which a key changes nothing. To llama.cpp, a scale or a limit of 0 is none.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.clamp_kqv attention.max_alibi_bias attention.temperature_scale attention.shared_kv_layers": (0,),
    "*_logit_softcapping swiglu_clamp* swiglu_limits* rope.scaling.alpha moe_every_n_layers": (0,),
    "attention.q_lora_rank attention.kv_lora_rank swin_norm": (0,),
    "logit_scale residual_scale attention.output_scale attention.value_scale classifier_free_guidance": (0, 1),
    "expert_weights_scale expert_group_count num_loops": (0, 1),
    "expert_gating_func": (0, 1, 3),  # unset, or a softmax before or after the choice, which normalized shares equate
    "expert_weights_norm attention.rope_pattern ssm.v_head_reordered": (True,),
    "pooling_layer": (True,),  # the first BERT files' name for the mean, which an encoder takes by default
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
# FP8 checkpoints' scales for a cache in 8 bits, and the frequencies that RoPE's settings give again.
HARMLESS_TENSORS = "blk.*.attn_k.k_scale blk.*.attn_v.v_scale blk.*.attn_rot_embd*"


def refuse_unread(
    architecture: str, settings: Settings, others: Settings, tensors: Collection[str], unused: Collection[str]
) -> None:
    """`others` has the keys in `NAMESPACES`, and `unused` those of the `tensors` that were not read."""
    if names := sorted(name for name in unused if not _matches(name, HARMLESS_TENSORS)):
        raise UnsupportedError(
            f"the model has {len(names)} tensors that ggjit would not use, such as "
            f"{', '.join(map(quoted, names[:3]))}, so its answers would be wrong"
        )
    rules = _conditions(settings, tensors)
    keys = {
        f"{architecture}.{key}": settings.values[key]
        for key in settings.unread()
        if not _is_harmless(key, settings.values[key], rules)
    } | {key: others.values[key] for key in others.unread()}
    if keys:
        shown = ", ".join(f"{quoted(key)} = {value!r:.40}" for key, value in list(keys.items())[:5])
        raise UnsupportedError(f"the model sets {shown}, which ggjit does not follow, so its answers could be wrong")


def _is_harmless(key: str, value: object, conditions: Mapping[str, Callable[[Any], bool]]) -> bool:
    return (
        any(_matches(key, patterns) for patterns in HARMLESS.values())
        or any(_matches(key, patterns) and value in values for patterns, values in NEUTRAL.items())
        or any(_matches(key, patterns) and holds(value) for patterns, holds in conditions.items())
    )


def _conditions(settings: Settings, tensors: Collection[str]) -> dict[str, Callable[[Any], bool]]:
    """Keys that change nothing given the rest of the file, each with a test of its value."""
    get, width = settings.values.get, settings.count("embedding_length")
    heads = get("attention.head_count")  # a list, or 0, where some layers or all have no attention
    heads = max(heads, key=lambda each: isinstance(each, int) and each, default=0) if isinstance(heads, list) else heads
    head = settings.count(
        "attention.key_length", width // heads if isinstance(heads, int) and heads > 0 else 0, least=0
    )
    window = get("attention.sliding_window") or 0
    # A file's flags for each layer have been made one if they agree. A period of 1 has no sliding layers either.
    pattern = get("attention.sliding_window_pattern")
    none_slide = pattern is False or (pattern == 1 and pattern is not True)
    no_window = none_slide or not window or (isinstance(window, int) and window >= settings.count("context_length"))
    no_experts, no_yarn = not any("_exps." in name for name in tensors), get("rope.scaling.type") != "yarn"
    no_rope = "rope.dimension_count" not in settings.read
    return {
        "expert_*": lambda _: no_experts,
        "attention.sliding_window attention.sliding_window_pattern": lambda _: no_window,
        "rope.freq_base_swa": lambda value: no_window or value == get("rope.freq_base"),
        "rope.dimension_count_swa": lambda value: no_window or value == get("rope.dimension_count", head),
        "attention.key_length_swa attention.value_length_swa": lambda value: no_window or value == head,
        "rope.scaling.yarn_ext_factor": lambda value: no_yarn or value in (1, -1),  # -1 leaves it to the kind
        "rope.scaling.yarn_log_multiplier": lambda value: no_yarn or value == 0,
        # The usual values. An architecture that has others reads these keys itself.
        "attention.scale": lambda value: is_unset_or_near(value, head**-0.5 if head else 0),
        "embedding_scale": lambda value: is_unset_or_near(value, 1),
        "hidden_activation": lambda value: value in ("silu", "swish", "swiglu"),
        # Converters copy these from any config that has them, even if no layer rotates anything.
        "rope.freq_base rope.dimension_count rope.scaling.type rope.scaling.factor": lambda _: no_rope,
    }


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())

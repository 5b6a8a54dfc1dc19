"""A tiny model with each tower, with every parameter random. tests/reference/towers.py records what they should give.

Those that llama.cpp converts have the published values of the settings that it drops. The others change them.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from support import tiny, variants

CONTEXT = 2048
FIRST = 310  # the id of the first of a family's tokens
FORCED = [40, 290, 77, 120]  # the answer, whatever the logits
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COLOURS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.4, 0.3]}
VIT = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 2}


@dataclass(frozen=True)
class Family:
    tokens: tuple  # the first stands for an image's embeddings
    marker: str  # what the template writes


QWEN = Family(("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"), "<|vision_start|><|image_pad|><|vision_end|>")
GEMMA3 = Family(("<image_soft_token>", "<start_of_image>", "<end_of_image>"), "<start_of_image>")
GEMMA4 = Family(("<|image|>", "<|image>", "<image|>"), "<|image|>")
MISTRAL = Family(("[IMG]", "[IMG_BREAK]", "[IMG_END]"), "[IMG]")


@dataclass(frozen=True)
class Seeing:
    family: Family
    variant: variants.Variant
    processor: dict


def _seeing(family, text, vision, processor, converted=True, fills=None, whole=None, published=None, **changes):
    """`text` names a variant, whose text config takes `changes`. `whole` changes the config around it."""
    base = variants.everything()[text]
    inner = {key: value for key, value in base.config.get("text_config", base.config).items() if key != "architectures"}
    config = {
        key: base.config[key] for key in base.config.keys() & {"architectures", "model_type", "tie_word_embeddings"}
    }
    config |= {"text_config": inner | {"max_position_embeddings": CONTEXT} | changes, "vision_config": vision}
    config |= {"image_token_id" if family in (QWEN, GEMMA4) else "image_token_index": FIRST} | (whole or {})
    kernels = {"*patch_embed*.weight": _kernel, "*patch_conv.weight": _kernel}
    variant = replace(base, config=config, converted=converted, fills=kernels | (fills or {}) | base.fills)
    return Seeing(family, replace(variant, published=published or base.published), processor)


def _nested(shapes):
    return {name.replace("vision_tower.", "vision_tower.vision_model."): shape for name, shape in shapes.items()}


def _kernel(random, shape):
    return random.normal(0, np.prod(shape[1:]) ** -0.5, shape)


def _between(low, high):
    return lambda random, shape: random.uniform(low, high, shape)


def _named(name, model_type, **config):
    return {"architectures": [f"{name}ForConditionalGeneration"], "model_type": model_type, **config}


_QWEN = {"depth": 3, "hidden_size": 64, "intermediate_size": 160, "num_heads": 2, "out_hidden_size": 64}
_QWEN |= {"patch_size": 16, "num_position_embeddings": 25}
_QWEN_PROCESSOR = COLOURS | {"patch_size": 16, "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}
_GEMMA4 = VIT | {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "position_embedding_size": 900}
_GEMMA4_PROCESSOR = {"patch_size": 4, "do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
# What an image's tokens see in the last layer changes no later token, so a full layer must come earlier too.
_FULL_FIRST = {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
_CLAMPS = {"*_min": _between(-2, -1), "*_max": _between(1, 2)}
_PIXTRAL = VIT | {"model_type": "pixtral", "image_size": 96, "patch_size": 4, "hidden_act": "silu"}
_PIXTRAL |= {"num_hidden_layers": 3}  # the converter names the projector's matrices only up to this number

MODELS = {
    "qwen3vl": _seeing(QWEN, "qwen3vl", _QWEN | {"deepstack_visual_indexes": [0, 1]}, _QWEN_PROCESSOR),
    "qwen3vlmoe": _seeing(
        QWEN,
        "qwen3vlmoe",
        _QWEN
        | {"patch_size": 4, "spatial_merge_size": 3, "temporal_patch_size": 3, "deepstack_visual_indexes": [2, 0]}
        | {"hidden_act": "silu", "rope_parameters": {"rope_type": "axial", "rope_theta": 50.0}},
        {
            "patch_size": 4,
            "merge_size": 3,
            "temporal_patch_size": 3,
            "min_pixels": 900,
            "max_pixels": 6000,
            "resample": 2,
        },
        converted=False,
        rope_scaling={"rope_type": "default", "mrope_section": [2, 3, 4]},  # fewer than the 16 pairs
    ),
    "qwen35": _seeing(QWEN, "qwen35", _QWEN | {"deepstack_visual_indexes": []}, _QWEN_PROCESSOR),
    "gemma3": _seeing(
        GEMMA3,
        "gemma3-nested",
        VIT | {"image_size": 50, "patch_size": 4, "layer_norm_eps": 1e-2, "vision_use_head": False},
        COLOURS | {"size": {"height": 50, "width": 50}, "image_seq_length": 36},
        whole={"mm_tokens_per_image": 36},
        published=_nested,
        num_hidden_layers=12,
    ),
    "gemma4": _seeing(  # like E2B
        GEMMA4,
        "gemma4",
        _GEMMA4 | {"use_clipped_linears": True},
        _GEMMA4_PROCESSOR,
        fills=_CLAMPS,
        whole=_named("Gemma4", "gemma4"),
    ),
    "gemma4-moe": _seeing(
        GEMMA4, "gemma4-moe", _GEMMA4 | {"standardize": True}, _GEMMA4_PROCESSOR, **_FULL_FIRST
    ),  # like 26B-A4B
    "gemma4-other": _seeing(
        GEMMA4,
        "gemma4",
        _GEMMA4
        | {"num_attention_heads": 4, "head_dim": 24, "pooling_kernel_size": 2, "rms_norm_eps": 1e-2}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0}},
        COLOURS | {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70, "do_normalize": True},
        converted=False,
        whole=_named("Gemma4", "gemma4"),
        use_bidirectional_attention="vision",
        pad_token_id=7,
    ),
    "gemma4-unified": _seeing(
        GEMMA4,
        "gemma4-moe",
        {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 280},
        _GEMMA4_PROCESSOR,
        whole=_named("Gemma4Unified", "gemma4_unified", audio_config={"audio_embed_dim": 8, "output_proj_dims": 8}),
        model_type="gemma4_unified_text",
        sliding_window=300,  # as published, longer than an image: transformers' two masks differ in a shorter one
        enable_moe_block=False,
        num_experts=None,
        top_k_experts=None,
        moe_intermediate_size=None,
        **_FULL_FIRST,
    ),
    "mistral3": _seeing(
        MISTRAL,
        "mistral3",
        _PIXTRAL,
        COLOURS | {"size": {"longest_edge": 96}},
        whole={"spatial_merge_size": 2},
        rms_norm_eps=0.05,
    ),
    "mistral3-other": _seeing(
        MISTRAL,
        "mistral3",
        _PIXTRAL | {"hidden_act": "gelu", "rope_theta": 30.0},
        {"size": {"longest_edge": 100}, "resample": 1},
        converted=False,
        whole={"spatial_merge_size": 3, "multimodal_projector_bias": True, "projector_hidden_act": "silu"},
    ),
}


def noise(width, height):
    """Coarse blocks of colour, so that a shift or another filter changes much."""
    blocks = np.random.RandomState(width).randint(0, 256, (min(height, 12), min(width, 17), 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def message(role, *parts):
    """Each part is a text, or the size of an image."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": noise(*x)} for x in parts
    ]
    return {"role": role, "content": content}


_OPENING = message("user", "Hello", (91, 40), " and", (33, 77), "is it")
CHATS = {
    "first": [_OPENING],
    "second": [_OPENING, message("assistant", "the world"), message("user", (50, 50), "that")],
    **{f"{x}x{y}": [message("user", (x, y))] for x, y in [(13, 1), (400, 5), (6, 500), (304, 272), (333, 517)]},
}


def answer(model, chat):
    """The logits before each token of FORCED, and the completion."""
    seen = []

    def force(ids, logits):
        seen.append(logits.copy())
        logits[FORCED[len(seen) - 1]] = 1e4

    completion = model.chat(CHATS[chat], len(FORCED), 0, logits_processor=force)
    return variants.sample(np.array(seen)), completion


def stored_path(name):
    return tiny.REFERENCE / "towers" / f"{name}.npz"


def reference(name):
    """transformers' logits and prompts' "lengths" by chat; the "metadata" and "prints" of llama.cpp's two files."""
    with np.load(stored_path(name)) as stored:
        return {**stored, **json.loads(stored["json"].tobytes())}


def build(folder, name, shapes=None):
    folder, model = Path(folder), MODELS[name]
    folder.mkdir(parents=True, exist_ok=True)
    tiny.write_tokenizer(folder)
    tokenizer, settings = (json.loads((folder / f"tokenizer{each}.json").read_text()) for each in ("", "_config"))
    vocab = tokenizer["model"]["vocab"]
    own = dict(enumerate(model.family.tokens, FIRST))
    vocab |= {own.get(number, f"spare{number}"): number for number in range(len(vocab), tiny.VOCAB)}
    tokenizer["added_tokens"] += [tokenizer["added_tokens"][0] | {"id": at, "content": x} for at, x in own.items()]
    tiny.write_json(folder / "tokenizer.json", tokenizer)
    template = TEMPLATE.replace("MARKER", model.family.marker)
    tiny.write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})
    tiny.write_json(folder / "config.json", model.variant.config)
    tiny.write_json(folder / "preprocessor_config.json", model.processor)
    shapes = shapes or reference(name)["shapes"]
    arrays = {key: np.float32(variants._fill(model.variant, key, tuple(shape))) for key, shape in shapes.items()}
    tiny.write_safetensors(folder / "model.safetensors", arrays)
    return folder

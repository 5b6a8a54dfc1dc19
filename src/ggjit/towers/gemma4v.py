"""The tower of Gemma 4: a ViT with Gemma's norms, over the image scaled to a fixed area. A token pools 9 patches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ggjit import ops
from ggjit.nn import vit
from ggjit.nn.decoder import Map
from ggjit.nn.linear import Linear, Norm
from ggjit.nn.vit import State, VitBlock
from ggjit.ops import Tensor
from ggjit.runtime.image_spans import ImageInput, Span
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.tower import Patches, Stage, Tower
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import MAX_HEAD_SIZE, CheckpointMapping, Settings, TensorRule, linear, to_f32
from ggjit.weights.mmproj import BICUBIC, TowerArchitecture, pixel_settings, resampling

if TYPE_CHECKING:
    from PIL.Image import Image

TOKENS = 280  # the most for an image, as published
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def load(weights: Weights) -> Tower:
    settings, width = weights.settings, weights.width
    merge, eps = settings.count("projector.scale_factor", 3), settings.number("attention.layer_norm_epsilon")
    embed, positions = vit.load_patch_embedding(weights), load_positions(weights)
    blocks = [_load_block(weights, name) for name in vit.block_names(weights)]
    standard = [weights.vector(f"v.std_{each}", width) for each in ("bias", "scale") if "v.std_bias" in weights]
    project = Linear.load(weights, "mm.input_projection", settings.count("projection_dim"), width)

    def embedded(state: State) -> State:
        return {"x": embed(state["pixels"] * 2.0 - 1.0) + positions(state)}

    def projector(state: State) -> State:  # (patches, width) -> (tokens, the decoder's width)
        x = vit.pooled(state["x"], merge**2) * width**0.5
        return {"x": project(ops.rms_norm((x - standard[0]) * standard[1] if standard else x, eps))}

    return tower(settings, settings.count("patch_size"), merge, [embedded, *blocks, projector], "sliding")


def load_positions(weights: Weights) -> Callable[[State], Tensor]:
    """A table for the columns and one for the rows."""
    table = weights.place(weights.find("v.position_embd.weight", 2, None, weights.width))
    return lambda state: ops.get_rows(table[0], state["columns"]) + ops.get_rows(table[1], state["rows"])


def _load_block(weights: Weights, name: str) -> VitBlock:
    settings, width = weights.settings, weights.width
    eps, base = settings.number("attention.layer_norm_epsilon"), settings.number("rope.freq_base", 100.0)
    heads, hidden = settings.count("attention.head_count"), settings.count("feed_forward_length")
    size = settings.count("attention.key_length", width // heads, most=MAX_HEAD_SIZE)
    keys = settings.count("attention.head_count_kv", heads) * size

    def load_linear(part: str, rows: int, columns: int) -> Map:
        """The smaller models clamp what goes into each matrix and what comes out."""
        plain = Linear.load(weights, f"{name}.{part}", rows, columns)
        if f"{name}.{part}.input_min" not in weights:
            return plain
        bounds = [float(weights.find(f"{name}.{part}.{each}", 1).numpy()[0]) for each in _BOUNDS]
        return lambda x: ops.clamp(plain(ops.clamp(x, *bounds[:2])), *bounds[2:])

    qkv = [load_linear(f"attn_{x}", rows, width) for x, rows in zip("qkv", (heads * size, keys, keys), strict=True)]
    gate, up = (load_linear(f"ffn_{each}", hidden, width) for each in ("gate", "up"))
    output, down = load_linear("attn_out", width, heads * size), load_linear("ffn_down", width, hidden)
    head_norms = [Norm.load(weights, f"{name}.attn_{each}_norm", size, eps) for each in "qk"]
    norms = [vit.rms_norm(weights, f"{name}.{each}") for each in ("ln1", "attn_post_norm", "ln2", "ffn_post_norm")]

    def prepare(qkv: Sequence[Tensor], state: State) -> list[Tensor]:
        rotated = partial(vit.rope_halves, first=state["columns"], second=state["rows"], mode="neox", base=base)
        return [rotated(head_norms[0](qkv[0])), rotated(head_norms[1](qkv[1])), ops.rms_norm(qkv[2], eps)]

    def mlp(x: Tensor) -> Tensor:
        return norms[3](down(ops.geglu(gate(x), up(x))))

    return VitBlock(
        size, norms[0], lambda x: [each(x) for each in qkv], lambda x: norms[1](output(x)), norms[2], mlp, prepare, 1.0
    )


def tower(
    settings: Settings, patch: int, merge: int, stages: Sequence[Stage], layers: Literal["all", "sliding"]
) -> Tower:
    """Gemma 4's processor around an encoder. In those `layers` of the larger decoders, an image sees all of itself."""
    step, resample = patch * merge, resampling(settings, BICUBIC)
    most = settings.count("max_soft_tokens", TOKENS, most=vit.MAX_EDGE)

    def grid(width: int, height: int) -> Span:
        factor = math.sqrt(most * step**2 / (width * height))
        rows, columns = (math.floor(factor * side / step) for side in (height, width))
        if rows and columns:
            return Span(rows, columns)
        return Span(1, min(width // height, most)) if not rows else Span(min(height // width, most), 1)

    def layout(width: int, height: int) -> list[str | Span]:
        return ["<|image>", grid(width, height), "<image|>"]

    def patches(image: Image) -> list[Patches]:
        span = grid(*image.size)
        return [vit.cut_patches(image.resize((span.columns * step, span.rows * step), resample), patch, merge)]

    both_ways, pad = settings.flag("use_bidirectional_attention"), settings.count("pad_token_id", 0, least=0)
    decoder = ImageInput(bidirectional=layers if both_ways else None, token=pad)
    return Tower("<|image|>", layout, patches, merge**2, stages, decoder)


def complete(tower: ModelFile, model: ModelFile) -> ModelFile:
    """llama.cpp's converter drops this setting. Google's models have it unless they have per-layer inputs."""
    both_ways = not model.metadata.get("gemma4.embedding_length_per_layer_input")
    return replace(tower, metadata={"clip.vision.use_bidirectional_attention": both_ways, **tower.metadata})


def shared_settings(config: Settings, vision: Settings, processor: Settings) -> dict[str, Any]:
    """Those of the processor, and of the decoder."""
    text, merge = config.section("text_config"), vision.count("pooling_kernel_size", 3)
    for key, value in {
        "patch_size": vision.count("patch_size"),
        "pooling_kernel_size": merge,
        "do_resize": True,
    }.items():
        processor.choice(key, value)
    processor = replace(processor, values={"do_normalize": False, **processor.values})
    return pixel_settings(processor, [0.0] * 3, [1.0] * 3, BICUBIC) | {
        "use_gelu": True,
        "vision.projection_dim": text.count("hidden_size", 2304),
        "vision.projector.scale_factor": merge,
        "vision.max_soft_tokens": processor.count("max_soft_tokens", TOKENS),
        "vision.use_bidirectional_attention": text.get("use_bidirectional_attention") == "vision",
        "vision.pad_token_id": text.count("pad_token_id", 0, least=0),
    }


_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}
_DEFAULTS |= {"num_key_value_heads": 12, "head_dim": 64, "patch_size": 16, "image_size": 224}  # nothing reads the last


def map_checkpoint(config: Settings, processor: Settings) -> CheckpointMapping:
    vision = vit.vision_config(config, _DEFAULTS)
    vision.choice("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    width, hidden, patch, size = map(vision.count, ("hidden_size", "intermediate_size", "patch_size", "head_dim"))
    queries, keys = (vision.count(each) * size for each in ("num_attention_heads", "num_key_value_heads"))
    settings = vit.vit_settings(vision, vision.number("rms_norm_eps", 1e-6)) | shared_settings(
        config, vision, processor
    )
    settings |= {"vision.attention.key_length": size, "vision.attention.head_count_kv": keys // size}
    settings["vision.rope.freq_base"] = vit.axial_rope_base(vision, 100.0)
    matrices = {
        "attn_q": ("self_attn.q_proj", queries, width),
        "attn_k": ("self_attn.k_proj", keys, width),
        "attn_v": ("self_attn.v_proj", keys, width),
        "attn_out": ("self_attn.o_proj", width, queries),
        "ffn_gate": ("mlp.gate_proj", hidden, width),
        "ffn_up": ("mlp.up_proj", hidden, width),
        "ffn_down": ("mlp.down_proj", width, hidden),
    }
    norms = {
        "ln1": "input",
        "attn_post_norm": "post_attention",
        "ln2": "pre_feedforward",
        "ffn_post_norm": "post_feedforward",
    }
    block = [TensorRule(f"{name}.weight", f"{source}_layernorm.weight", (width,)) for name, source in norms.items()]
    block += [TensorRule(f"attn_{x}_norm.weight", f"self_attn.{x}_norm.weight", (size,)) for x in "qk"]
    for name, (source, rows, columns) in matrices.items():
        block += linear(name, f"{source}.linear", (rows, columns))
        if vision.flag("use_clipped_linears"):
            block += [TensorRule(f"{name}.{each}", f"{source}.{each}", (), lambda x: x.reshape(1)) for each in _BOUNDS]

    def channels_first(x: Tensor) -> Tensor:
        return to_f32(x.reshape(width, patch, patch, 3).permute(0, 3, 1, 2))

    embedder, places = "vision_tower.patch_embedder", vision.count("position_embedding_size", 10240)
    rules = [
        *linear("v.patch_embd", f"{embedder}.input_proj", (width, 3 * patch**2), transform=channels_first),
        TensorRule("v.position_embd.weight", f"{embedder}.position_embedding_table", (2, places, width)),
        *vit.in_every_block(settings["vision.block_count"], block, "vision_tower.encoder.layers"),
        *linear("mm.input_projection", "embed_vision.embedding_projection", (settings["vision.projection_dim"], width)),
    ]
    if vision.flag("standardize"):
        rules += [TensorRule(f"v.std_{each}", f"vision_tower.std_{each}", (width,)) for each in ("bias", "scale")]
    return CheckpointMapping(settings, rules)


TOWER = TowerArchitecture(
    "gemma4v", ("gemma4",), ("vision_tower", "embed_vision"), map_checkpoint, ("gemma4",), complete
)

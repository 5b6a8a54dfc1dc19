"""The tower of Qwen3-VL and Qwen 3.5: a ViT over an image of nearly its own size, whose patches are merged in fours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ggjit import ops
from ggjit.errors import ArgumentError
from ggjit.models.qwen3vl import deepstack_layers
from ggjit.nn import vit
from ggjit.nn.decoder import Map
from ggjit.nn.linear import Linear
from ggjit.nn.vit import ACTIVATIONS, State, VitBlock, affine
from ggjit.ops import Tensor
from ggjit.runtime.image_spans import ImageInput, Span
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.tower import Patches, Stage, Tower
from ggjit.weights.mapping import CheckpointMapping, Settings, TensorRule, linear, to_f32
from ggjit.weights.mmproj import BICUBIC, CLIP_MEAN, CLIP_STD, TowerArchitecture, pixel_settings, resampling

if TYPE_CHECKING:
    from PIL.Image import Image

EPS = 1e-6  # whatever a file says: llama.cpp's converter writes the decoder's
MAX_RATIO = 200  # of an image's sides
FEWEST_PIXELS, MOST_PIXELS = 1 << 16, 1 << 24  # as published; llama.cpp's converter drops them


def load(weights: Weights) -> Tower:
    settings, width = weights.settings, weights.width
    patch, merge = settings.count("patch_size"), settings.count("spatial_merge_size", 2)
    pixels = settings.count("image_min_pixels", FEWEST_PIXELS), settings.count("image_max_pixels", MOST_PIXELS)
    resample, base = resampling(settings, BICUBIC), settings.number("rope.freq_base", 1e4)
    activation, merged = ACTIVATIONS[settings.choice("hidden_act", *ACTIVATIONS)], width * merge**2
    embed, table = vit.load_patch_embedding(weights), weights.place(weights.find("v.position_embd.weight", None, width))
    side = math.isqrt(int(table.shape[0]))

    def layout(width: int, height: int) -> list[Span]:
        return [Span(*_grid(height, width, patch * merge, *pixels))]

    def patches(image: Image) -> list[Patches]:
        down, across = (n * merge for n in _grid(image.height, image.width, patch * merge, *pixels))
        cut = vit.cut_patches(image.resize((across * patch, down * patch), resample), patch, merge)
        # The table of positions is stretched over the image, so a patch has a share of four of its rows.
        places = np.stack([cut["rows"], cut["columns"]], 1)  # (patches, 2)
        exact = (places * (side - 1) / np.maximum([down - 1, across - 1], 1))[:, None]
        corners = np.floor(exact) + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])  # (patches, 4, 2)
        rows, shares = np.minimum(corners, side - 1).astype(int) @ [side, 1], (1 - abs(exact - corners)).prod(2)
        return [{"pixels": cut["pixels"], "places": np.tile(places, 2), "corners": rows, "shares": shares}]

    def embedded(state: State) -> State:
        rows = (ops.get_rows(table, state["corners"][:, n]) * state["shares"][:, n : n + 1] for n in range(4))
        return {"x": sum(rows, embed(state["pixels"]))}

    def rotated(qkv: Sequence[Tensor], state: State) -> list[Tensor]:
        sections = [int(qkv[0].shape[-1]) // 4] * 2
        q, k = (ops.rope(x, state["places"].T, mode="vision", sections=sections, freq_base=base) for x in qkv[:2])
        return [q, k, qkv[2]]

    def load_merger(norm: str, size: int, first: str, second: str) -> Map:
        normed, up = vit.layer_norm(weights, norm, size, EPS), Linear.load(weights, first, merged, merged)
        down = Linear.load(weights, second, settings.count("projection_dim"), merged)
        return lambda x: down(ops.gelu_erf(up(normed(x.reshape(-1, size)).reshape(-1, merged))))

    stages: list[Stage] = [embedded]
    deepstack: list[str] = []
    for name in vit.block_names(weights):
        block = VitBlock.load(
            weights, name, vit.load_mlp(weights, name, activation), partial(vit.layer_norm, width=width, eps=EPS)
        )
        stages.append(replace(block, prepare=rotated))
        if f"{(own := name.replace('blk', 'deepstack'))}.norm.weight" in weights:
            stages.append(partial(_kept, own, load_merger(f"{own}.norm", merged, f"{own}.fc1", f"{own}.fc2")))
            deepstack.append(own)
    merger = load_merger("v.post_ln", width, "mm.0", "mm.2")
    stages.append(lambda state: {"x": ops.concat([merger(state["x"]), *(state[each] for each in deepstack)], 1)})
    decoder = ImageInput(len(deepstack), "imrope")
    return Tower("<|image_pad|>", layout, patches, merge**2, stages, decoder, ("<|vision_start|>", "<|vision_end|>"))


def _kept(name: str, merger: Map, state: State) -> State:
    return {name: merger(state["x"])}


def _grid(height: int, width: int, step: int, fewest: int, most: int) -> list[int]:
    """The rows and columns of tokens, each `step` pixels a side, that are nearest to an image's size within limits."""
    if max(width, height) > MAX_RATIO * min(width, height):
        raise ArgumentError(f"an image is {width} by {height}; one side may be at most {MAX_RATIO} times the other")
    grid = [round(side / step) for side in (height, width)]
    if math.prod(grid) * step**2 > most:
        return [max(math.floor(side / math.sqrt(height * width / most) / step), 1) for side in (height, width)]
    if math.prod(grid) * step**2 < fewest:
        return [math.ceil(side * math.sqrt(fewest / (height * width)) / step) for side in (height, width)]
    return grid


_DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}


def map_checkpoint(config: Settings, processor: Settings) -> CheckpointMapping:
    vision = vit.vision_config(config, _DEFAULTS)
    width, hidden, depth, patch = map(vision.count, ("hidden_size", "intermediate_size", "depth", "patch_size"))
    merge, frames = vision.count("spatial_merge_size", 2), vision.count("temporal_patch_size", 2, most=16)
    places, out = vision.count("num_position_embeddings", 2304), vision.count("out_hidden_size", 3584)
    deepstack = deepstack_layers(config) if "_vl" in config.get("model_type", "_vl") else []
    for key, value in {"patch_size": patch, "merge_size": merge, "do_resize": True}.items():
        processor.choice(key, value)
    named = {"num_hidden_layers": depth, "num_attention_heads": vision.count("num_heads")}
    size = processor.section("size")
    settings = {
        **vit.vit_settings(
            replace(vision, values={**vision.values, **named, "image_size": math.isqrt(places) * patch}), EPS
        ),
        **pixel_settings(processor, CLIP_MEAN, CLIP_STD, BICUBIC),
        "use_gelu": True,
        "vision.hidden_act": vision.choice("hidden_act", *ACTIVATIONS),
        "vision.rope.freq_base": vit.axial_rope_base(vision, 1e4),
        "vision.projection_dim": out,
        "vision.spatial_merge_size": merge,
        "vision.is_deepstack_layers": [index in deepstack for index in range(depth)],
        "vision.image_min_pixels": processor.count("min_pixels", size.count("shortest_edge", 56 * 56)),
        "vision.image_max_pixels": processor.count("max_pixels", size.count("longest_edge", 28 * 28 * 1280)),
    }

    def merger(source: str, norm: str, size: int, first: str, second: str) -> list[TensorRule]:
        merged = width * merge**2
        up = linear(first, f"{source}.linear_fc1", (merged, merged), True)
        return affine(norm, f"{source}.norm", size) + up + linear(second, f"{source}.linear_fc2", (out, merged), True)

    def later_frames(x: Tensor) -> Tensor:
        return sum((to_f32(x[:, :, n]) for n in range(1, frames)), to_f32(x[:, :, 0]) * 0.0)

    block = affine("ln1", "norm1", width) + affine("ln2", "norm2", width)
    block += linear("attn_qkv", "attn.qkv", (3 * width, width), True)
    block += linear("attn_out", "attn.proj", (width, width), True)
    block += linear("ffn_up", "mlp.linear_fc1", (hidden, width), True)
    block += linear("ffn_down", "mlp.linear_fc2", (width, hidden), True)
    kernel = "visual.patch_embed.proj.weight", (width, 3, frames, patch, patch)
    rules = [
        TensorRule("v.patch_embd.weight", *kernel, lambda x: to_f32(x[:, :, 0])),
        TensorRule("v.patch_embd.weight.1", *kernel, later_frames),
        TensorRule("v.patch_embd.bias", "visual.patch_embed.proj.bias", (width,)),
        TensorRule("v.position_embd.weight", "visual.pos_embed.weight", (places, width), to_f32),
        *vit.in_every_block(depth, block, "visual.blocks"),
        *merger("visual.merger", "v.post_ln", width, "mm.0", "mm.2"),
    ]
    for number, index in enumerate(deepstack):
        norm, first, second = (f"v.deepstack.{index}.{each}" for each in ("norm", "fc1", "fc2"))
        rules += merger(f"visual.deepstack_merger_list.{number}", norm, width * merge**2, first, second)
    return CheckpointMapping(settings, rules)


_TYPES, _DECODERS = (
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
)
TOWER = TowerArchitecture("qwen3vl_merger", _TYPES, ("visual",), map_checkpoint, _DECODERS)

"""What vision transformers share: cutting an image into patches, their embedding, and the pre-norm block."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ggjit import ops
from ggjit.nn.decoder import Map
from ggjit.nn.gpt2_block import LayerNorm
from ggjit.nn.linear import Linear, Linears, Norm
from ggjit.ops import Tensor
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.tower import Stage
from ggjit.weights.mapping import MAX_HEADS, MAX_LAYERS, Settings, TensorRule, linear, rope_section, rope_type

if TYPE_CHECKING:
    from PIL.Image import Image

State = Mapping[str, Tensor]
MAX_PATCH = 128  # pixels a side
MAX_EDGE = 1 << 14  # pixels a side, of a resized image
# By transformers' names.
ACTIVATIONS: dict[str, Map] = {
    "gelu_pytorch_tanh": ops.gelu,
    "gelu_new": ops.gelu,
    "gelu": ops.gelu_erf,
    "silu": ops.silu,
}


def cut_patches(image: Image | NDArray[Any], size: int, merge: int) -> dict[str, NDArray[Any]]:
    """A (height, width, 3) image as "pixels", (patches, 3 * size * size), with each patch's "rows" and "columns".

    The patches of each square of `merge` a side are adjacent, so that a reshape merges them.
    """
    pixels = np.asarray(image)
    down, across = (n // size // merge for n in pixels.shape[:2])
    pixels = pixels.reshape(down, merge, size, across, merge, size, 3).transpose(0, 3, 1, 4, 6, 2, 5)
    row, column, inner_row, inner_column = np.indices((down, across, merge, merge)).reshape(4, -1)
    places = {"rows": row * merge + inner_row, "columns": column * merge + inner_column}
    return {"pixels": pixels.reshape(len(row), -1), **places}


def load_patch_embedding(weights: Weights) -> Map:
    """The convolution whose stride is its size, as a matmul: (patches, 3 * size * size) -> (patches, width)."""
    width, size = weights.width, weights.settings.count("patch_size", most=MAX_PATCH)
    kernel = weights.find(name := "v.patch_embd.weight", width, 3, size, size)
    if f"{name}.1" in weights:  # for a video's second frame, which is the image again
        kernel = kernel.astype("f32") + weights.find(f"{name}.1", *kernel.shape).astype("f32")
    matrix = weights.stack([kernel.reshape(width, -1)])
    bias = weights.vector("v.patch_embd.bias", width) if "v.patch_embd.bias" in weights else 0.0
    return lambda pixels: mul_mat_as_stored(matrix, pixels) + bias


def layer_norm(weights: Weights, name: str, width: int, eps: float) -> LayerNorm:
    return LayerNorm(weights.vector(f"{name}.weight", width), weights.vector(f"{name}.bias", width), eps)


def rms_norm(weights: Weights, name: str) -> Norm:
    return Norm.load(weights, name, weights.width, weights.settings.number("attention.layer_norm_epsilon"))


def rope_halves(x: Tensor, first: Tensor, second: Tensor, mode: str, base: float, scale: float = 1.0) -> Tensor:
    """Rotates each half of a head by a position of its own. `scale` multiplies the second's frequencies."""
    half = int(x.shape[-1]) // 2
    x = ops.rope(x, first, n_dims=half, mode=mode, freq_base=base)
    return ops.rope(x, second, n_offs=half, mode=mode, freq_base=base, freq_scale=scale)


def pooled(x: Tensor, count: int) -> Tensor:
    """The mean of each `count` adjacent rows."""
    return ops.mean(x.reshape(-1, count, x.shape[1]).permute(0, 2, 1), -1)


def block_names(weights: Weights) -> list[str]:
    return [f"v.blk.{index}" for index in range(weights.settings.count("block_count", most=MAX_LAYERS))]


def load_mlp(weights: Weights, layer: str, activation: Map) -> Map:
    """Older converters wrote the two matrices under each other's names, which their shapes show."""
    width, up, down = weights.width, f"{layer}.ffn_up", f"{layer}.ffn_down"
    if weights.find(f"{up}.weight", None, None).shape[1] != width:
        up, down = down, up
    hidden = int(weights.find(f"{up}.weight", None, width).shape[0])
    first, second = Linear.load(weights, up, hidden, width), Linear.load(weights, down, width, hidden)
    return lambda x: second(activation(first(x)))


@dataclass(frozen=True)
class VitBlock:
    """A `Stage` in which every patch sees all others. Any of its parts can be replaced by another function."""

    head_size: int
    attention_norm: Map
    qkv: Callable[[Tensor], Sequence[Tensor]]
    output: Map
    mlp_norm: Map
    mlp: Map
    # Changes Q, K and V, each (patches, heads, size), as RoPE and norms of heads do.
    prepare: Callable[[Sequence[Tensor], State], Sequence[Tensor]] = lambda qkv, state: qkv
    scale: float | None = None

    @staticmethod
    def load(weights: Weights, layer: str, mlp: Map, norm: Callable[[Weights, str], Map] = LayerNorm.load) -> VitBlock:
        width, heads = weights.width, weights.settings.count("attention.head_count", most=MAX_HEADS)
        if width % heads:
            raise weights.settings.invalid("attention.head_count", heads, f"a divisor of the width, {width}")
        qkv = Linears.load_fused(weights, f"{layer}.attn_qkv", {f"{layer}.attn_{x}": width for x in "qkv"}, width)
        output = Linear.load(weights, f"{layer}.attn_out", width, width)
        return VitBlock(width // heads, norm(weights, f"{layer}.ln1"), qkv, output, norm(weights, f"{layer}.ln2"), mlp)

    def __call__(self, state: State) -> State:
        x = state["x"]  # (patches, width)
        qkv = self.prepare([y.reshape(x.shape[0], -1, self.head_size) for y in self.qkv(self.attention_norm(x))], state)
        q, k, v = (y.permute(1, 0, 2) for y in qkv)  # (heads, patches, size)
        x = x + self.output(ops.flash_attn_ext(q, k, v, scale=self.scale).reshape(x.shape[0], -1))
        return {"x": x + self.mlp(self.mlp_norm(x))}


def load_siglip(weights: Weights) -> tuple[list[Stage], Map]:
    """SigLIP's stages, for a square of `image_size`, and the norm that follows them."""
    settings = weights.settings
    settings.choice("use_gelu", True)
    side = settings.count("image_size") // settings.count("patch_size")
    embed = load_patch_embedding(weights)
    table = weights.place(weights.find("v.position_embd.weight", side * side, weights.width))

    def embedded(state: State) -> State:
        return {
            "x": embed(state["pixels"]) + ops.get_rows(table, state["rows"] * side + state["columns"]).astype("f32")
        }

    blocks = [VitBlock.load(weights, name, load_mlp(weights, name, ops.gelu)) for name in block_names(weights)]
    return [embedded, *blocks], LayerNorm.load(weights, "v.post_ln")


def affine(name: str, source: str, width: int) -> list[TensorRule]:
    """The weight and the bias of a LayerNorm."""
    return [TensorRule(f"{name}.{each}", f"{source}.{each}", (width,)) for each in ("weight", "bias")]


def in_every_block(depth: int, rules: Sequence[TensorRule], layers: str) -> list[TensorRule]:
    return [
        replace(each, name=f"v.blk.{index}.{each.name}", source=tuple(f"{layers}.{index}.{x}" for x in each.sources))
        for index in range(depth)
        for each in rules
    ]


def vision_config(config: Settings, defaults: Mapping[str, Any]) -> Settings:
    vision = config.section("vision_config")
    return replace(vision, values={**defaults, **{key: x for key, x in vision.values.items() if x is not None}})


def vit_settings(config: Settings, eps: float) -> dict[str, Any]:
    """The sizes that every mmproj file gives."""
    return {
        "vision.image_size": config.count("image_size"),
        "vision.patch_size": config.count("patch_size", most=MAX_PATCH),
        "vision.embedding_length": config.count("hidden_size"),
        "vision.feed_forward_length": config.count("intermediate_size"),
        "vision.block_count": config.count("num_hidden_layers", most=MAX_LAYERS),
        "vision.attention.head_count": config.count("num_attention_heads"),
        "vision.attention.layer_norm_epsilon": eps,
    }


def axial_rope_base(config: Settings, default: float) -> float:
    rope = rope_section(config)
    rope_type(rope, "axial")
    return rope.number("rope_theta", config.number("rope_theta", default))


def map_siglip(config: Settings, root: str) -> tuple[dict[str, Any], list[TensorRule]]:
    """The settings and rules for a SigLIP `config` that has its defaults. `root` begins its tensors' names."""
    config.choice("hidden_act", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")
    config.choice("num_channels", 3)
    width, hidden = config.count("hidden_size"), config.count("intermediate_size")
    size, patch = config.count("image_size"), config.count("patch_size")
    depth = config.count("num_hidden_layers", most=MAX_LAYERS)
    settings = {"use_gelu": True, **vit_settings(config, config.number("layer_norm_eps", 1e-6))}
    block = affine("ln1", "layer_norm1", width) + affine("ln2", "layer_norm2", width)
    for each in ("q", "k", "v", "out"):
        block += linear(f"attn_{each}", f"self_attn.{each}_proj", (width, width), True)
    block += linear("ffn_up", "mlp.fc1", (hidden, width), True) + linear("ffn_down", "mlp.fc2", (width, hidden), True)
    embeddings = f"{root}.embeddings"
    return settings, [
        TensorRule("v.patch_embd.weight", f"{embeddings}.patch_embedding.weight", (width, 3, patch, patch)),
        TensorRule("v.patch_embd.bias", f"{embeddings}.patch_embedding.bias", (width,)),
        TensorRule("v.position_embd.weight", f"{embeddings}.position_embedding.weight", ((size // patch) ** 2, width)),
        *in_every_block(depth, block, f"{root}.encoder.layers"),
        *affine("v.post_ln", f"{root}.post_layernorm", width),
    ]

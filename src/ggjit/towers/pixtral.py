"""The tower of Mistral 3: Pixtral's ViT over an image of nearly its own size, with a token after each row."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ggjit import ops
from ggjit.gguf import LazyTensors
from ggjit.nn import vit
from ggjit.nn.linear import GatedMlp, Linear, Norm
from ggjit.nn.vit import ACTIVATIONS, State, VitBlock
from ggjit.ops import Tensor
from ggjit.runtime.image_spans import Span
from ggjit.runtime.model_loader import Weights, model_settings
from ggjit.runtime.tower import Patches, Stage, Tower
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import TABLE, CheckpointMapping, Settings, TensorRule, linear, pair_halves, to_f32
from ggjit.weights.mmproj import BICUBIC, CLIP_MEAN, CLIP_STD, TowerArchitecture, pixel_settings, resampling

if TYPE_CHECKING:
    from PIL.Image import Image

BREAK, BREAK_ROW = "[IMG_BREAK]", "v.token_embd.img_break"


def load(weights: Weights) -> Tower:
    settings, width, out = weights.settings, weights.width, weights.settings.count("projection_dim")
    patch, merge = settings.count("patch_size"), settings.count("spatial_merge_size", 1)
    edge = settings.count("preproc_image_size", settings.count("image_size"), most=vit.MAX_EDGE)
    resample, base = resampling(settings, BICUBIC), settings.number("rope.freq_base", 1e4)
    gating = ACTIVATIONS[settings.choice("hidden_act", "gelu" if settings.flag("use_gelu") else "silu", *ACTIVATIONS)]
    activation = ACTIVATIONS[settings.choice("projector.hidden_act", "gelu", *ACTIVATIONS)]
    embed, first_norm = vit.load_patch_embedding(weights), vit.rms_norm(weights, "v.pre_ln")
    weights.pass_over(BREAK_ROW)

    def grid(width: int, height: int) -> list[int]:
        ratio = max(height / edge, width / edge, 1)
        return [max(-(-math.floor(side / ratio) // (patch * merge)), 1) for side in (width, height)]

    def layout(width: int, height: int) -> list[str | Span]:
        columns, rows = grid(width, height)
        row: list[str | Span] = [Span(1, columns), BREAK]
        return [*(row * rows)[:-1], "[IMG_END]"]

    def patches(image: Image) -> list[Patches]:
        width, height = (n * patch * merge for n in grid(*image.size))
        return [vit.cut_patches(image.resize((width, height), resample), patch, merge)]

    def rotated(qkv: Sequence[Tensor], state: State) -> list[Tensor]:
        """Rows take the even frequencies of a whole head, and columns the odd ones."""
        step = base ** (-2 / int(qkv[0].shape[-1]))
        return [*(vit.rope_halves(x, state["rows"], state["columns"], "normal", base, step) for x in qkv[:2]), qkv[2]]

    def load_block(name: str) -> VitBlock:
        mlp = GatedMlp.load(weights, name, lambda gate, up: gating(gate) * up)
        return replace(VitBlock.load(weights, name, mlp, vit.rms_norm), prepare=rotated)

    blocks = [load_block(name) for name in vit.block_names(weights)]
    merges = "mm.patch_merger.weight" in weights or merge > 1  # not so in Pixtral 12B
    if merges:
        norm = Norm.load(weights, "mm.input_norm", width, settings.number("projector.layer_norm_epsilon", 1e-5))
        merger = Linear.load(weights, "mm.patch_merger", width, width * merge**2)
    up, down = Linear.load(weights, "mm.1", out, width), Linear.load(weights, "mm.2", out, out)

    def projector(state: State) -> State:  # (patches, width) -> (tokens, the decoder's width)
        x = state["x"]
        if merges:
            x = merger(ops.cont(norm(x).reshape(-1, merge**2, width).permute(0, 2, 1)).reshape(-1, width * merge**2))
        return {"x": down(activation(up(x)))}

    stages: list[Stage] = [lambda state: {"x": first_norm(embed(state["pixels"]))}, *blocks, projector]
    return Tower("[IMG]", layout, patches, merge**2, stages)


def complete(tower: ModelFile, model: ModelFile) -> ModelFile:
    """The projector's norm has the decoder's epsilon. llama.cpp wants the embedding of the token between rows here."""
    eps, tokens = (
        model_settings(model.metadata).get("attention.layer_norm_rms_epsilon"),
        model.metadata.get("tokenizer.ggml.tokens", []),
    )
    loaders: dict[str, Callable[[], Tensor]] = {
        name: partial(tower.tensors.__getitem__, name) for name in tower.tensors
    }
    if BREAK in tokens:
        loaders.setdefault(BREAK_ROW, lambda: to_f32(model.tensors[TABLE][tokens.index(BREAK)]))
    metadata = {"clip.vision.projector.layer_norm_epsilon": eps, **tower.metadata}
    return replace(tower, metadata=metadata, tensors=LazyTensors(loaders))


_DEFAULTS = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_DEFAULTS |= {"image_size": 1024, "patch_size": 16}


def map_checkpoint(config: Settings, processor: Settings) -> CheckpointMapping:
    vision, merge = vit.vision_config(config, _DEFAULTS), config.count("spatial_merge_size", 2)
    width, hidden, patch, depth = map(
        vision.count, ("hidden_size", "intermediate_size", "patch_size", "num_hidden_layers")
    )
    out, bias = config.section("text_config").count("hidden_size", 4096), config.flag("multimodal_projector_bias")
    vision.choice("model_type", "pixtral")
    config.choice("vision_feature_layer", -1, depth, [-1], [depth])
    processor.choice("do_resize", True)
    processor.choice("do_center_crop", False)
    gating = vision.choice("hidden_act", "gelu", *ACTIVATIONS)
    settings = {
        **vit.vit_settings(vision, 1e-5),
        **pixel_settings(processor, CLIP_MEAN, CLIP_STD, BICUBIC),
        "use_silu" if gating == "silu" else "use_gelu": True,
        "vision.hidden_act": gating,
        "vision.projector.hidden_act": config.choice("projector_hidden_act", "gelu", *ACTIVATIONS),
        "vision.rope.freq_base": vit.axial_rope_base(vision, 1e4),
        "vision.projection_dim": out,
        "vision.spatial_merge_size": merge,
        "vision.preproc_image_size": processor.section("size").count(
            "longest_edge", None if processor.get("size") else 1024
        ),
    }
    paired = pair_halves(vision.count("num_attention_heads"))
    block = [
        TensorRule("ln1.weight", "attention_norm.weight", (width,)),
        TensorRule("ln2.weight", "ffn_norm.weight", (width,)),
        *linear("attn_q", "attention.q_proj", (width, width), transform=paired),
        *linear("attn_k", "attention.k_proj", (width, width), transform=paired),
        *linear("attn_v", "attention.v_proj", (width, width)),
        *linear("attn_out", "attention.o_proj", (width, width)),
        *linear("ffn_gate", "feed_forward.gate_proj", (hidden, width)),
        *linear("ffn_up", "feed_forward.up_proj", (hidden, width)),
        *linear("ffn_down", "feed_forward.down_proj", (width, hidden)),
    ]
    rules = [
        TensorRule("v.patch_embd.weight", "vision_tower.patch_conv.weight", (width, 3, patch, patch), to_f32),
        TensorRule("v.pre_ln.weight", "vision_tower.ln_pre.weight", (width,)),
        *vit.in_every_block(depth, block, "vision_tower.transformer.layers"),
        TensorRule("mm.input_norm.weight", "multi_modal_projector.norm.weight", (width,)),
        *linear("mm.patch_merger", "multi_modal_projector.patch_merger.merging_layer", (width, width * merge**2)),
        *linear("mm.1", "multi_modal_projector.linear_1", (out, width), bias),
        *linear("mm.2", "multi_modal_projector.linear_2", (out, out), bias),
    ]
    return CheckpointMapping(settings, rules)


_ROOTS, _DECODERS = ("vision_tower", "multi_modal_projector"), ("mistral3", "mistral4", "llama")
TOWER = TowerArchitecture("pixtral", ("mistral3",), _ROOTS, map_checkpoint, _DECODERS, complete)

"""The tower of Gemma 3: SigLIP over the image stretched to a square, and the mean of each block of patches."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ggjit.nn import vit
from ggjit.nn.vit import State
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.runtime.image_spans import ImageInput, Span
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.tower import Patches, Tower
from ggjit.weights.mapping import CheckpointMapping, Settings, TensorRule, plus_one, to_f32
from ggjit.weights.mmproj import BILINEAR, TowerArchitecture, pixel_settings, resampling

if TYPE_CHECKING:
    from PIL.Image import Image


def load(weights: Weights) -> Tower:
    settings, (stages, last_norm) = weights.settings, vit.load_siglip(weights)
    size, patch = settings.count("image_size", most=vit.MAX_EDGE), settings.count("patch_size")
    merge, resample, side = settings.count("projector.scale_factor", 4), resampling(settings, BILINEAR), size // patch
    if side % merge:
        raise settings.invalid("projector.scale_factor", merge, f"a divisor of the {side} patches a side")
    norm = vit.rms_norm(weights, "mm.soft_emb_norm")
    transposed = weights.find("mm.input_projection.weight", weights.width, settings.count("projection_dim"))
    matrix = weights.stack([transposed.astype("f32").T])
    parts: list[str | Span] = ["\n\n<start_of_image>", Span(side // merge, side // merge), "<end_of_image>\n\n"]

    def patches(image: Image) -> list[Patches]:
        return [
            vit.cut_patches(image.resize((size, size), resample).crop((0, 0, side * patch, side * patch)), patch, merge)
        ]

    def projector(state: State) -> State:  # (patches, width) -> (tokens, the decoder's width)
        return {"x": mul_mat_as_stored(matrix, norm(vit.pooled(last_norm(state["x"]), merge**2)))}

    decoder = ImageInput(bidirectional="all")
    return Tower("<start_of_image>", lambda width, height: parts, patches, merge**2, [*stages, projector], decoder)


_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_DEFAULTS |= {"image_size": 224, "patch_size": 16}


def map_checkpoint(config: Settings, processor: Settings) -> CheckpointMapping:
    vision = vit.vision_config(config, _DEFAULTS)
    vision.choice("model_type", "siglip_vision_model")
    settings, rules = vit.map_siglip(vision, "vision_tower")
    size, width = vision.count("image_size"), vision.count("hidden_size")
    side, tokens = size // vision.count("patch_size"), config.count("mm_tokens_per_image", 256)
    if math.isqrt(tokens) ** 2 != tokens or side % math.isqrt(tokens):
        raise config.invalid("mm_tokens_per_image", tokens, f"the square of a divisor of {side}")
    for key, value in {"size": {"height": size, "width": size}, "do_resize": True, "do_pan_and_scan": False}.items():
        processor.choice(key, value, size)
    out = config.section("text_config").count("hidden_size", 2304)
    settings |= pixel_settings(processor, [0.5] * 3, [0.5] * 3, BILINEAR)
    settings |= {"vision.projection_dim": out, "vision.projector.scale_factor": side // math.isqrt(tokens)}
    rules += [
        TensorRule("mm.soft_emb_norm.weight", "multi_modal_projector.mm_soft_emb_norm.weight", (width,), plus_one),
        TensorRule(
            "mm.input_projection.weight", "multi_modal_projector.mm_input_projection_weight", (width, out), to_f32
        ),
    ]
    return CheckpointMapping(settings, rules, ignored=["vision_tower.head.*"])


TOWER = TowerArchitecture("gemma3", ("gemma3",), ("vision_tower", "multi_modal_projector"), map_checkpoint, ("gemma3",))

"""The tower of Gemma 4 12B, which has no blocks: each token is a projection of one large patch."""

from dataclasses import replace

from ggjit import ops
from ggjit.nn import vit
from ggjit.nn.linear import Linear
from ggjit.nn.vit import State, affine
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.tower import Tower
from ggjit.towers import gemma4v
from ggjit.weights.mapping import CheckpointMapping, Settings, TensorRule, linear, to_f32
from ggjit.weights.mmproj import TowerArchitecture


def load(weights: Weights) -> Tower:
    settings, width = weights.settings, weights.width
    patch = settings.count("patch_size") * settings.count("projector.scale_factor", 3)
    eps, sizes = settings.number("attention.layer_norm_epsilon"), (3 * patch**2, width, width)
    norms = [vit.layer_norm(weights, f"v.patch_norm.{n}", size, 1e-5) for n, size in enumerate(sizes, 1)]
    embed, positions = Linear.load(weights, "v.patch_embd", width, sizes[0]), gemma4v.load_positions(weights)
    project = Linear.load(weights, "mm.input_projection", settings.count("projection_dim"), width)

    def embedded(state: State) -> State:
        x = norms[2](norms[1](embed(norms[0](state["pixels"]))) + positions(state))
        return {"x": project(ops.rms_norm(x, eps))}

    return gemma4v.tower(settings, patch, 1, [embedded], "all")  # as in transformers; llama.cpp has "sliding"


def map_checkpoint(config: Settings, processor: Settings) -> CheckpointMapping:
    vision = vit.vision_config(config, {"patch_size": 16})
    text = {"use_bidirectional_attention": "vision", **config.section("text_config").values}  # this model's default
    settings = gemma4v.shared_settings(replace(config, values={"text_config": text}), vision, processor)
    width, places = vision.count("mm_embed_dim", 3840), vision.count("mm_posemb_size", 1120)
    pixels = (vision.count("patch_size") * settings["vision.projector.scale_factor"]) ** 2
    settings |= {
        "vision.image_size": 224,  # llama.cpp needs this and the zeros, and uses none of them
        **dict.fromkeys(("vision.feed_forward_length", "vision.block_count", "vision.attention.head_count"), 0),
        "vision.patch_size": vision.count("patch_size"),
        "vision.embedding_length": width,
        "vision.attention.layer_norm_epsilon": vision.number("rms_norm_eps", 1e-6),
    }

    def channels_first(x: Tensor) -> Tensor:
        return x.reshape(-1, pixels, 3).permute(0, 2, 1).reshape(*x.shape)

    root = "vision_embedder"
    rules = [
        *(
            replace(each, transform=channels_first)
            for each in affine("v.patch_norm.1", f"{root}.patch_ln1", 3 * pixels)
        ),
        *linear("v.patch_embd", f"{root}.patch_dense", (width, 3 * pixels), transform=channels_first),
        TensorRule("v.patch_embd.bias", f"{root}.patch_dense.bias", (width,)),
        *affine("v.patch_norm.2", f"{root}.patch_ln2", width),
        TensorRule(
            "v.position_embd.weight", f"{root}.pos_embedding", (places, 2, width), lambda x: to_f32(x.permute(1, 0, 2))
        ),
        *affine("v.patch_norm.3", f"{root}.pos_norm", width),
        *linear("mm.input_projection", "embed_vision.embedding_projection", (settings["vision.projection_dim"], width)),
    ]
    return CheckpointMapping(settings, rules)


_ROOTS = ("vision_embedder", "embed_vision")
TOWER = TowerArchitecture("gemma4uv", ("gemma4_unified",), _ROOTS, map_checkpoint, ("gemma4",), gemma4v.complete)

"""The tower of SmolVLM, SmolVLM2 and Idefics3: SigLIP over square tiles and a small copy of the whole image."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ggjit.nn.linear import Linear
from ggjit.nn.vit import State, cut_patches, load_siglip, map_siglip
from ggjit.runtime.image_spans import Span
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.tower import Patches, Tower
from ggjit.weights.mapping import CheckpointMapping, Settings, linear
from ggjit.weights.mmproj import LANCZOS, TowerArchitecture, pixel_settings, resampling

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_EDGE = 4096
AROUND = "<fake_token_around_image>"


def load(weights: Weights) -> Tower:
    settings, (stages, norm) = weights.settings, load_siglip(weights)
    tile, patch = settings.count("image_size", most=MAX_EDGE), settings.count("patch_size")
    merge, resample = settings.count("projector.scale_factor"), resampling(settings, LANCZOS)
    edge, splits = settings.count("preproc_image_size", 4 * tile, least=0), settings.flag("image_splitting", True)
    if tile % (patch * merge):
        raise settings.invalid("image_size", tile, f"a multiple of {patch * merge}")
    project = Linear.load(weights, "mm.model.fc", settings.count("projection_dim"), weights.width * merge**2)
    span = Span(tile // patch // merge, tile // patch // merge)

    def sizes(width: int, height: int) -> list[tuple[int, int]]:
        """The sizes that an image is given in turn. The last is whole tiles."""
        steps = [_fitted(width, height, edge)] if edge else []
        return [*steps, _tiled(*(steps[0] if steps else (width, height)), tile) if splits else (tile, tile)]

    def layout(width: int, height: int) -> list[str | Span]:
        columns, rows = (side // tile for side in sizes(width, height)[-1])
        parts: list[str | Span] = []
        for row in range(rows if rows * columns > 1 else 0):
            for column in range(columns):
                parts += f"{AROUND}<row_{row + 1}_col_{column + 1}>", span
            parts.append("\n\n" if row == rows - 1 else "\n")
        return [*parts, f"{AROUND}<global-img>", span, AROUND]

    def patches(image: Image) -> list[Patches]:
        for size in sizes(*image.size):
            image = image.resize(size, resample)
        corners = [(x, y) for y in range(0, image.height, tile) for x in range(0, image.width, tile)]
        tiles = [image.crop((x, y, x + tile, y + tile)) for x, y in corners if len(corners) > 1]
        return [cut_patches(each, patch, merge) for each in (*tiles, image.resize((tile, tile), resample))]

    def connector(state: State) -> State:  # (patches, width) -> (tokens, the decoder's width)
        return {"x": project(norm(state["x"]).reshape(-1, weights.width * merge**2))}

    return Tower("<image>", layout, patches, merge**2, [*stages, connector])


def _fitted(width: int, height: int, edge: int) -> tuple[int, int]:
    """The longer side becomes `edge`, and the other an even number."""

    def scaled(width: int, height: int, edge: int) -> tuple[int, int]:
        ratio = width / height
        return (edge, int(edge / ratio)) if width >= height else (int(edge * ratio), edge)

    x, y = scaled(width, height, edge)
    x, y = (x, max(y + y % 2, 1)) if width >= height else (max(x + x % 2, 1), y)
    x, y = scaled(x, y, MAX_EDGE) if edge > MAX_EDGE else (x, y)
    return max(x, 1), max(y, 1)


def _tiled(width: int, height: int, tile: int) -> tuple[int, int]:
    ratio, longer = width / height, -(-max(width, height) // tile) * tile
    shorter = max(-(-int(longer / ratio if width >= height else longer * ratio) // tile), 1) * tile
    return (longer, shorter) if width >= height else (shorter, longer)


_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
_DEFAULTS |= {"image_size": 224, "patch_size": 32}


def map_checkpoint(config: Settings, processor: Settings) -> CheckpointMapping:
    vision, merge = config.section("vision_config"), config.count("scale_factor", 2)
    settings, rules = map_siglip(replace(vision, values=_DEFAULTS | dict(vision.values)), "vision_model")
    tile, width = settings["vision.image_size"], config.section("text_config").count("hidden_size", 4096)
    processor.section("max_image_size").choice("longest_edge", tile)
    processor.choice("image_seq_len", (tile // settings["vision.patch_size"] // merge) ** 2)
    edge = processor.section("size").count("longest_edge", None if processor.get("size") else 4 * 364)
    settings |= pixel_settings(processor, [0.5] * 3, [0.5] * 3, LANCZOS) | {
        "vision.projection_dim": width,
        "vision.projector.scale_factor": merge,
        "vision.preproc_image_size": edge * processor.flag("do_resize", True),
        "vision.image_splitting": processor.flag("do_image_splitting", True),
    }
    shape = width, settings["vision.embedding_length"] * merge**2
    return CheckpointMapping(settings, rules + linear("mm.model.fc", "connector.modality_projection.proj", shape))


TOWER = TowerArchitecture(
    "idefics3", ("idefics3", "smolvlm"), ("vision_model", "connector"), map_checkpoint, ("llama",)
)

"""A tiny SmolVLM with every parameter random, and pictures and chats for it and for the published one."""

import base64
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from support import tiny, variants

PUBLISHED = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>"]
VISION = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIG = {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "model_type": "idefics3",
    "scale_factor": 2,
    "tie_word_embeddings": False,
    "text_config": {"model_type": "llama", **variants.SIZES, "max_position_embeddings": 1024},
    "vision_config": {**VISION, "image_size": 32, "patch_size": 4, "layer_norm_eps": 1e-2},
}
PROCESSOR = {
    "image_processor_type": "Idefics3ImageProcessor",
    "processor_class": "Idefics3Processor",
    "image_mean": [0.3, 0.5, 0.6],
    "image_std": [0.2, 0.4, 0.3],
    "max_image_size": {"longest_edge": 32},
    "size": {"longest_edge": 64},
    "resample": 3,
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '[<image>]' }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = [(640, 480), (333, 1000), (512, 512), (1, 1), (10000, 1), (3, 2000), (4032, 3024), (2049, 513)]


def noise(width, height, seed=0):
    """Coarse blocks of colour, so that a shift or another filter changes much."""
    blocks = np.random.RandomState(seed).randint(0, 256, (min(height, 12), min(width, 17), 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def disc(colour, size=(512, 128)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((size[0] // 2 - 50, 14, size[0] // 2 + 50, 114), fill=colour)
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def user(*parts):
    """A message of texts and images."""

    def part(each):
        is_text = isinstance(each, str) and not each.startswith("data:")
        return {"type": "text", "text": each} if is_text else {"type": "image_url", "image_url": {"url": each}}

    return {"role": "user", "content": list(map(part, parts))}


CHATS = {
    "one": [user(noise(90, 70), "What is it")],
    "three": [
        user("Hello", noise(20, 100, 1), noise(5, 5, 2)),
        {"role": "assistant", "content": "the world"},
        user("and", noise(90, 70), "?"),
    ],
}
PUBLISHED_CHAT = [user(disc("red"), "What color is the circle?")]


def last_logits(model, messages, **options):
    """The logits after the prompt, and the completion."""
    seen = []
    answer = model.chat(
        messages, 1, 0, logits_processor=lambda ids, logits: seen.append(logits.copy()) or logits, **options
    )
    return seen[0], answer


def reference():
    with np.load(tiny.REFERENCE / "smolvlm.npz") as stored:
        return {**stored, **json.loads(stored["json"].tobytes())}


def build(folder, shapes=None, seed=0, **processor):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tiny.write_tokenizer(folder)
    tokenizer, settings = (json.loads((folder / f"tokenizer{each}.json").read_text()) for each in ("", "_config"))
    first = len(tokenizer["model"]["vocab"])
    added = [tokenizer["added_tokens"][0] | {"id": first + at, "content": text} for at, text in enumerate(TOKENS)]
    tiny.write_json(folder / "tokenizer.json", tokenizer | {"added_tokens": tokenizer["added_tokens"] + added})
    tiny.write_json(folder / "tokenizer_config.json", settings | {"chat_template": TEMPLATE})
    tiny.write_json(folder / "config.json", CONFIG | {"image_token_id": first})
    tiny.write_json(folder / "preprocessor_config.json", PROCESSOR | processor)
    tiny.write_json(folder / "processor_config.json", {"image_seq_len": 16, "processor_class": "Idefics3Processor"})
    variant, shapes = variants.Variant(CONFIG, seed=seed), shapes or reference()["shapes"]
    arrays = {name: variants._fill(variant, name, tuple(shape)).astype(np.float32) for name, shape in shapes.items()}
    tiny.write_safetensors(folder / "model.safetensors", arrays)
    return folder

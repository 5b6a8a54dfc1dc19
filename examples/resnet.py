"""ResNet-50 classifies an image, in one compiled function. With no image it draws a clock.

pip install pillow safetensors
python examples/resnet.py [IMAGE] [--type q8_0] [--device webgpu]
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageOps
from safetensors.numpy import load_file

import ggjit as gg

MODEL = "microsoft/resnet-50"
TYPES = ("f32", "bf16", "q8_0")
EPSILON = 1e-5  # of the batch norms
BLOCK = 32  # weights that q8_0 scales together

Layer = Callable[[gg.Tensor], gg.Tensor]


def settings(name: str) -> dict:
    return json.loads(Path(hf_hub_download(MODEL, f"{name}.json")).read_text())


def clock() -> Image.Image:
    image = Image.new("RGB", (400, 300), "steelblue")
    pen = ImageDraw.Draw(image)

    def ray(hour: float, start: int, end: int, width: int) -> None:
        x, y = math.sin(hour * math.pi / 6), -math.cos(hour * math.pi / 6)
        pen.line([(round(200 + x * radius), round(150 + y * radius)) for radius in (start, end)], "black", width)

    pen.ellipse((80, 30, 320, 270), "ivory", "saddlebrown", 10)
    for hour in range(12):
        ray(hour, 85, 103, 5)
    ray(10.2, -10, 55, 7)
    ray(2, -10, 80, 4)
    return image


def preprocess(image: Image.Image) -> np.ndarray:
    """(1, 3, 224, 224): the middle of the image, scaled and normalized as it was in training."""
    config = settings("preprocessor_config")
    side, shorter = config["size"], int(config["size"] / config["crop_pct"])
    sizes = [shorter * size // min(image.size) for size in image.size]
    left, top = ((size - side) // 2 for size in sizes)
    middle = image.convert("RGB").resize(sizes, config["resample"]).crop((left, top, left + side, top + side))
    pixels = (np.asarray(middle) / 255 - config["image_mean"]) / config["image_std"]
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def resnet(dtype: str, device: str) -> Layer:
    """(N, 3, H, W) -> (N, 1000) logits, with convolution kernels of type `dtype`."""
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def convolution(name: str, stride: int = 1) -> Layer:
        """With its batch norm folded in: that scales each output channel and adds a bias."""
        gain, shift, mean, variance = (
            weights[f"{name}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        original, factor = weights[f"{name}.convolution.weight"], gain / np.sqrt(variance + EPSILON)
        rows = original.reshape(len(original), -1) * factor[:, None]
        fits = dtype != "q8_0" or rows.shape[1] % BLOCK == 0  # all but the first kernel, whose rows have 147 weights
        kernel = gg.tensor(rows, dtype if fits else "f32", device).reshape(original.shape)
        bias = gg.tensor((shift - mean * factor)[:, None, None], device=device)
        return lambda x: gg.conv_2d(kernel, x, stride, padding=original.shape[-1] // 2) + bias

    def bottleneck(name: str, stride: int) -> Layer:
        narrow, middle, widen = (convolution(f"{name}.layer.{i}", stride if i == 1 else 1) for i in range(3))
        has_shortcut = f"{name}.shortcut.convolution.weight" in weights
        shortcut = convolution(f"{name}.shortcut", stride) if has_shortcut else lambda x: x
        return lambda x: gg.relu(widen(gg.relu(middle(gg.relu(narrow(x))))) + shortcut(x))

    stem = convolution("resnet.embedder.embedder", stride=2)
    blocks = [
        bottleneck(f"resnet.encoder.stages.{stage}.layers.{number}", stride=2 if stage and not number else 1)
        for stage, depth in enumerate(settings("config")["depths"])
        for number in range(depth)
    ]
    head, head_bias = (gg.tensor(weights[f"classifier.1.{part}"], device=device) for part in ("weight", "bias"))

    def forward(x: gg.Tensor) -> gg.Tensor:
        x = gg.pool_2d(gg.relu(stem(x)), "max", 3, stride=2, padding=1)
        for block in blocks:
            x = block(x)
        return gg.mul_mat(head, gg.pool_2d(x, "avg", x.shape[2:]).reshape(x.shape[:2])) + head_bias

    return gg.compile(forward)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Classify an image with ResNet-50.")
    parser.add_argument("image", nargs="?", help="any file that Pillow reads")
    parser.add_argument("--type", type=str.lower, choices=TYPES, default="f32", help="of the convolution kernels")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    try:
        image = ImageOps.exif_transpose(Image.open(options.image)) if options.image else clock()
        pixels = gg.tensor(preprocess(image), device=options.device)
        shares = gg.soft_max(resnet(options.type, options.device)(pixels)).numpy()[0]
    except (OSError, gg.Error) as error:
        parser.exit(1, f"{error}\n")
    labels = settings("config")["id2label"]
    for number in np.argsort(-shares)[:5]:
        print(f"{shares[number]:6.1%}  {labels[str(number)]}")


if __name__ == "__main__":
    main()

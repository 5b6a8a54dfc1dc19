"""Trains a small vision transformer to tell horizontal, vertical and diagonal stripes apart.

python examples/vit.py [--device webgpu]
"""

import argparse

import ggjit as gg

SIDE, PATCH, WIDTH, HEADS, LAYERS, CLASSES = 16, 4, 32, 4, 2, 3


def linear(inputs, outputs):
    return {"weight": gg.randn(outputs, inputs) * inputs**-0.5, "bias": gg.zeros(outputs)}


def norm():
    return {"weight": gg.ones(WIDTH), "bias": gg.zeros(WIDTH)}


def initial():
    sizes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    return {
        "patch": linear(PATCH * PATCH, WIDTH),
        "cls": gg.zeros(1, 1, WIDTH),
        "positions": 0.02 * gg.randn(1, (SIDE // PATCH) ** 2 + 1, WIDTH),
        "blocks": [
            {"norm1": norm(), "norm2": norm(), **{name: linear(*size) for name, size in sizes.items()}}
            for _ in range(LAYERS)
        ],
        "norm": norm(),
        "head": linear(WIDTH, CLASSES),
    }


def dense(x, layer):
    return x @ layer["weight"].T + layer["bias"]


def attention(x, block):
    batch, tokens, _ = x.shape
    q, k, v = (each.view(batch, tokens, HEADS, -1).transpose(1, 2) for each in dense(x, block["qkv"]).chunk(3, dim=-1))
    shares = (q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5).softmax(dim=-1)
    return dense((shares @ v).transpose(1, 2).flatten(2), block["out"])


def network(p, images):
    batch, across = images.shape[0], SIDE // PATCH
    patches = images.view(batch, across, PATCH, across, PATCH).permute(0, 1, 3, 2, 4).reshape(batch, across**2, -1)
    x = gg.cat([p["cls"].expand(batch, -1, -1), dense(patches, p["patch"])], dim=1) + p["positions"]
    for block in p["blocks"]:
        x = x + attention(gg.layer_norm(x, **block["norm1"]), block)
        x = x + dense(gg.gelu_erf(dense(gg.layer_norm(x, **block["norm2"]), block["up"])), block["down"])
    return dense(gg.layer_norm(x[:, 0], **p["norm"]), p["head"])


@gg.compile
def step(p, images, labels, rate):
    loss = gg.cross_entropy_loss(network(p, images), labels)
    return gg.tree_map(lambda w, g: w - rate * g, p, gg.grad(loss, p)), loss


def stripes(count, device):
    """Noisy images, (count, SIDE, SIDE), and the direction of each one's stripes."""
    labels = gg.randint(0, CLASSES, (count,))
    across, down = gg.meshgrid(gg.arange(SIDE), gg.arange(SIDE))
    waves = gg.sin(1.3 * gg.stack([down, across, down + across])[labels] + 2 * gg.pi * gg.rand(count, 1, 1))
    return (waves + 0.3 * gg.randn(count, SIDE, SIDE)).to(device), labels.to(device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a vision transformer.")
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    gg.manual_seed(0)
    parameters = gg.tree_map(lambda x: x.to(device), initial())
    for count in range(150):
        parameters, loss = step(parameters, *stripes(32, device), 0.1 * (1 - count / 150))
        if count % 50 == 0:
            print(f"step {count}: loss {loss:.4f}")
    images, labels = stripes(256, device)
    print(f"held-out accuracy: {(network(parameters, images).argmax(dim=-1) == labels).float().mean():.1%}")

"""PyTorch's rate on a prompt, for a Llama of given shapes in bf16 with random weights. It prints one line of JSON.

gpu.py runs this in a process of its own, since PyTorch brings its own CUDA libraries.
"""

import argparse
import json
import time
from collections.abc import Callable
from statistics import median

import torch
from torch.nn import functional


def seconds(work: Callable[[], torch.Tensor], repetitions: int = 7) -> float:
    times = []
    for _ in range(2 + repetitions):
        start = time.perf_counter()
        work().item()  # which waits for the device
        times.append(time.perf_counter() - start)
    return median(times[2:])


def llama(shape: list[int], tokens: int, device: str) -> Callable[[], torch.Tensor]:
    """As in ggjit, Q, K and V are one product, gate and up another, and only the last token gets logits."""
    vocabulary, width, hidden, layers, heads, key_heads = shape
    size = width // heads

    def matrix(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, dtype=torch.bfloat16, device=device) * (0.3 / columns**0.5)

    table, output, gain = matrix(vocabulary, width), matrix(vocabulary, width), matrix(1, width)[0] + 1
    sizes = ((heads + 2 * key_heads) * size, width), (width, width), (2 * hidden, width), (width, hidden)
    distinct = [[matrix(*each) for each in sizes] for _ in range(2)]  # more than a cache holds, and fits an 8 GB card
    weights = [distinct[layer % 2] for layer in range(layers)]
    ids = torch.arange(tokens, device=device)
    angles = (ids[:, None] * 500000.0 ** (-torch.arange(0, size, 2, device=device) / size)).repeat(1, 2)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def normed(x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, (width,), gain, 1e-5)

    def forward() -> torch.Tensor:
        x = table[ids % vocabulary]
        for qkv, out, gate_up, down in weights:
            split = functional.linear(normed(x), qkv).view(1, tokens, -1, size).transpose(1, 2)
            qk, v = split.split([heads + key_heads, key_heads], 1)
            low, high = qk.chunk(2, -1)
            q, k = (qk * cos + torch.cat([-high, low], -1) * sin).split([heads, key_heads], 1)
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            x = x + functional.linear(attended.transpose(1, 2).reshape(tokens, width), out)
            gate, up = functional.linear(normed(x), gate_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(normed(x[-1]), output).argmax()

    return forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help='"gpu" is the first GPU that PyTorch has')
    parser.add_argument("tokens", type=int)
    parser.add_argument("shape", type=int, nargs=6, help="vocabulary, width, hidden, layers, heads, key heads")
    options = parser.parse_args()
    if options.device == "gpu":
        if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
            raise SystemExit("PyTorch has no GPU here")
        options.device = "cuda" if torch.cuda.is_available() else "mps"
    name = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    with torch.inference_mode():
        data = torch.ones(1 << 28, device=options.device)
        report = {
            "pytorch": f"{torch.__version__} on {name}",
            "read_gb_per_second": data.nbytes / seconds(data.sum) / 1e9,
        }
        del data
        forward = llama(options.shape, options.tokens, options.device)
        print(json.dumps(report | {"prompt_tokens_per_second": options.tokens / seconds(forward)}))


if __name__ == "__main__":
    main()

import numpy as np

from support.variants import SIZES, Variant

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False}
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    **SIZES,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 21,
    "rope_theta": 5000.0,
    "rope_scaling": YARN,
}
FILLS = {
    "*gate_up_proj_bias": lambda random, shape: random.normal(0, 5, shape),  # so that the limit of 7 is reached
    "*gate_up_proj": lambda random, shape: random.normal(0, 0.1, shape),
    "*down_proj": lambda random, shape: random.normal(0, 0.005, shape),
    "*_blocks": lambda random, shape: random.randint(0, 256, shape, np.uint8),
    "*gate_up_proj_scales": lambda random, shape: random.randint(119, 122, shape, np.uint8),
    "*down_proj_scales": lambda random, shape: random.randint(114, 117, shape, np.uint8),
}


def in_mxfp4(shapes):
    packed = dict(shapes)
    for name in [name for name in shapes if name.endswith(("gate_up_proj", "down_proj"))]:
        count, columns, rows = packed.pop(name)
        packed |= {f"{name}_blocks": [count, rows, columns // 32, 16], f"{name}_scales": [count, rows, columns // 32]}
    return packed


VARIANTS = {
    "gpt-oss": Variant(GPT_OSS, FILLS, peer_differs="llama.cpp always rounds the ends of YaRN's ramp to whole pairs"),
    "gpt-oss-mxfp4": Variant(
        {**GPT_OSS, "rope_scaling": {**YARN, "truncate": True}, "quantization_config": {"quant_method": "mxfp4"}},
        FILLS,
        in_mxfp4,
    ),
}

"""Holds PEFT adapters on the tiny models to the peft library, and stores some of its results for the tests.

    python tests/reference/peft_adapters.py [VARIANT ...]

It needs torch, transformers and peft. Each adapter changes every matrix that peft can, and is applied both to the
checkpoint and to the GGUF file that ggjit makes of it.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import peft
import torch
import transformers
from safetensors import safe_open
from support import adapters, tiny, variants

import ggjit as gg
from ggjit import convert
from ggjit.runtime.executor import BatchEntry
from ggjit.runtime.kv_cache import SequenceState

STORED = ("llama3", "deepseek-v3", "qwen35", "gpt2", "gpt-oss", "bert")


def load(folder, variant):
    kind = getattr(transformers, variant.config["architectures"][0])
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad(), safe_open(folder / "model.safetensors", "pt") as file:
        for name, buffer in model.named_buffers():
            if name.endswith("balancing_biases"):  # transformers resets Zaya's last one to -1 after loading it
                buffer.copy_(file.get_tensor(name))
    return model.base_model if variant.encoder else model


def settings(model, name):
    table, kinds = model.get_input_embeddings(), (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    modules = [key for key, each in model.named_modules() if isinstance(each, kinds) or each is table]
    parameters = [
        key
        for key, each in model.named_parameters()
        if key.rpartition(".")[0] not in modules
        and ((each.ndim == 3 and "experts" in key) or key.endswith((".gate.weight", ".router.weight")))
    ]
    return peft.LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules=modules,
        target_parameters=parameters or None,
        use_rslora=name == "llama3",
        rank_pattern={"v_proj": 8},
        alpha_pattern={r"layers\.1\..*k_proj": 12, "experts.down_proj": 9, "gate.weight": 3},
    )


def check(name, root):
    variant, folder = variants.everything()[name], variants.build(root / "model", name)
    model = load(folder, variant)
    peft.get_peft_model(model, settings(model, name)).save_pretrained(root / "made", save_embedding_layers=False)
    with safe_open(root / "made" / "adapter_model.safetensors", "np") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    config = json.loads((root / "made" / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    adapter = adapters.write_peft(root / "adapter", config, shapes)
    with torch.no_grad():
        plain, ids = load(folder, variant), torch.tensor([variants.IDS])
        before = plain(ids)[0][0].numpy()
        expected = peft.PeftModel.from_pretrained(plain, adapter)(input_ids=ids)[0][0].numpy()
    if name in STORED:
        text = np.frombuffer(json.dumps({"config": config, "shapes": shapes}).encode(), np.uint8)
        (tiny.REFERENCE / "peft").mkdir(exist_ok=True)
        np.savez_compressed(tiny.REFERENCE / "peft" / name, json=text, results=variants.sample(expected)[::4])
    print(f"{name}: the adapter changes the results by {variants.error(before, expected):.2f}")
    for source in (folder, convert(folder, root / "model.gguf")):
        with gg.load(source, device="cpu", threads=1, lora=adapter, draft=None) as ours:
            results = ours._engine.get_executor()([BatchEntry(SequenceState(), variants.IDS, len(variants.IDS))])
        error = np.median(list(map(variants.error, results, expected)))  # experts all but tie for some tokens
        print(f"  {source.name}: {error:.1e}{' FAILED' * int(error > variants.TOLERANCE)}", flush=True)


warnings.simplefilter("ignore")
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
for each in sys.argv[1:] or STORED:
    with tempfile.TemporaryDirectory() as place:
        try:
            check(each, Path(place))
        except (gg.Error, ValueError, RuntimeError) as error:
            print(f"{each} FAILED: {error!r:.500}", flush=True)

"""Stores what the tests expect of multi-token prediction layers. It needs torch and transformers.

    python tests/reference/nextn.py LLAMA_CPP_SOURCE

transformers has no such layer, so it is made of a model of one layer, behind the norms and the projection that
llama.cpp's graphs have. Tensor names and settings are those of llama.cpp's converter.
"""

import json
import logging
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np

SOURCE = Path(sys.argv[1])
sys.path[:0] = map(str, (Path(__file__).parents[1], SOURCE, SOURCE / "gguf-py"))

import conversion.base  # noqa: E402
import gguf  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from support import nextn, tiny, variants  # noqa: E402


def text_model(folder, config, arrays):
    folder.mkdir()
    tiny.write_json(folder / "config.json", config)
    tiny.write_safetensors(folder / "model.safetensors", arrays)
    model, report = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, attn_implementation="eager"
    )
    assert not report["missing_keys"], report
    return model


def logits(name, scratch):
    config, qwen = variants.everything()[name].config, name.startswith("qwen")
    config = {**config["text_config"], "architectures": ["Qwen3_5ForCausalLM"]} if "text_config" in config else config
    arrays = {key.replace("language_model.", ""): x for key, x in variants.arrays(name, nextn.shapes(name)).items()}
    main = text_model(scratch / "main", config, arrays)
    layer, outer = ("mtp.layers.0.", "mtp.") if qwen else ("model.layers.2.",) * 2
    parts = "pre_fc_norm_embedding pre_fc_norm_hidden fc norm" if qwen else "enorm hnorm eh_proj shared_head.norm"
    enorm, hnorm, project, last_norm = (arrays[f"{outer}{part}.weight"] for part in parts.split())
    table = arrays.get(f"{outer}embed_tokens.weight", arrays["model.embed_tokens.weight"])
    own = {f"model.layers.0.{key.removeprefix(layer)}": x for key, x in arrays.items() if key.startswith(layer)}
    own |= {"model.embed_tokens.weight": table, "model.norm.weight": last_norm}
    own["lm_head.weight"] = arrays.get(f"{outer}shared_head.head.weight", arrays.get("lm_head.weight", table))
    changes = {"layer_types": ["full_attention"]} if qwen else {"first_k_dense_replace": 0}
    predictor = text_model(scratch / "own", {**config, **changes, "num_hidden_layers": 1}, own)

    def norm(x, weight):
        module = type(main.model.norm)(nextn.WIDTH, config["rms_norm_eps"])
        module.weight.copy_(torch.tensor(weight))
        return module(x)

    def guess(states, ids):
        both = torch.cat([norm(torch.tensor(table[ids]), enorm), norm(states, hnorm)], 1)
        return predictor.model(inputs_embeds=(both @ torch.tensor(project).T)[None]).last_hidden_state[0]

    states = main.model(torch.tensor([variants.IDS[:-2]])).last_hidden_state[0]
    first = guess(states, variants.IDS[1:-1])
    return variants.sample(predictor.lm_head(guess(torch.cat([states, first[-1:]]), variants.IDS[1:])).numpy())


def converted(name, scratch):
    """The converter drops this layer for DeepSeek-V3 and keeps it for V3.2, so here it is told to keep it."""
    folder, output = nextn.build(scratch / "whole", name), scratch / "theirs.gguf"
    architecture = conversion.get_model_class(variants.everything()[name].config["architectures"][0])
    architecture.set_vocab = lambda _: None
    if name == "deepseek-v3":
        architecture = conversion.get_model_class("Glm4MoeLiteForCausalLM")  # its subclass that does
        architecture.set_vocab = lambda _: None
        config = {**variants.everything()[name].config, "architectures": ["Glm4MoeLiteForCausalLM"]}
        tiny.write_json(folder / "config.json", config)
    sys.argv = ["convert", str(folder), "--outfile", str(output), "--outtype", "f32"]
    runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")
    file = gguf.GGUFReader(output)
    keys = ("block_count", "nextn_predict_layers", "recurrent_layers")
    return {
        "metadata": {key: field.contents() for key, field in file.fields.items() if key.endswith(keys)},
        "prints": {each.name: variants.fingerprint(each.data) for each in file.tensors},
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    stored = {}
    for name in nextn.NAMES:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            stored[name] = logits(name, Path(scratch))
            stored[f"{name}.json"] = np.frombuffer(json.dumps(converted(name, Path(scratch))).encode(), np.uint8)
    np.savez_compressed(nextn.STORED, **stored)

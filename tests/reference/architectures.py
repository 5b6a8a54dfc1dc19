"""Holds each tiny model to transformers by three routes, and stores what the tests need to do without either peer.

    python tests/reference/architectures.py LLAMA_CPP_SOURCE [VARIANT ...]

The routes are ggjit on the checkpoint, ggjit on a GGUF that llama.cpp's converter wrote, and llama.cpp on the GGUF that
ggjit wrote. It needs torch, transformers and llama-cpp-python, whose source package has llama.cpp's under vendor/.

If only the third route passes, the fault is in the architecture's `load`. If only the second does, it is in
`map_checkpoint`. Where llama.cpp lacks a route, the variant sets `converted` or `peer_runs` to false.
"""

import json
import logging
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

HERE = Path(__file__).parent
SOURCE = Path(*sys.argv[1:2])
if not (SOURCE / "convert_hf_to_gguf.py").exists():
    sys.exit(f"The first argument must be the folder of llama.cpp's source.\n\n{__doc__}")
sys.path[:0] = map(str, (HERE.parent, HERE.parents[1] / "benchmarks", SOURCE, SOURCE / "gguf-py"))

import conversion.base  # noqa: E402
import peer  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors import safe_open  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from support import tiny, variants  # noqa: E402
from transformers.integrations.mxfp4 import convert_moe_packed_tensors  # noqa: E402

import ggjit as gg  # noqa: E402
from ggjit import convert  # noqa: E402
from ggjit.runtime.executor import BatchEntry  # noqa: E402
from ggjit.runtime.kv_cache import SequenceState  # noqa: E402
from ggjit.weights.convert import open_model  # noqa: E402


def shapes_of(folder, variant):
    folder.mkdir()
    tiny.write_json(folder / "config.json", variant.config)
    getattr(transformers, variant.config["architectures"][0])(
        transformers.AutoConfig.from_pretrained(folder)
    ).save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "np") as file:
        return variant.published({name: file.get_slice(name).get_shape() for name in file.keys()})  # noqa: SIM118


def dequantized(folder, config):
    """By transformers' own function, which it will not call at load without the accelerate package."""
    plain, tensors = folder.with_name("dequantized"), load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        parts = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*parts, dtype=torch.float32)
    plain.mkdir()
    tiny.write_json(plain / "config.json", {key: config[key] for key in config.keys() - {"quantization_config"}})
    tiny.write_safetensors(plain / "model.safetensors", {name: tensor.numpy() for name, tensor in tensors.items()})
    return plain


def expected(folder, variant):
    """The logits, or an encoder's last states, and every layer's hidden states."""
    folder = dequantized(folder, variant.config) if "quantization_config" in variant.config else folder
    model, report = getattr(transformers, variant.config["architectures"][0]).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, attn_implementation="eager"
    )
    assert not report["missing_keys"], report  # a weight that was not loaded would be random
    with torch.no_grad(), safe_open(folder / "model.safetensors", "pt") as file:
        for name, buffer in model.named_buffers():
            if name.endswith("balancing_biases"):  # transformers resets Zaya's last one to -1 after loading it
                buffer.copy_(file.get_tensor(name))
        run = model.base_model if variant.encoder else model
        output = run(torch.tensor([variants.IDS]), output_hidden_states=True)
        states = output.hidden_states
        if len(states[0]) > 1:  # Gemma 3n's streams come first, and are not joined at the end
            states = [*(each[0] for each in states[:-1]), model.base_model(torch.tensor([variants.IDS]))[0]]
    alike = len({each.shape for each in states}) == 1  # not so with several residual streams
    return output[0][0].numpy(), torch.cat(states).numpy() if alike else None


def their_file(folder, output, variant):
    """The converter knows tokenizers by their hashes, so it is told that this one is GPT-2's."""
    architecture = conversion.get_model_class(variant.config["architectures"][0])
    for each in (architecture, *(inner for inner in vars(architecture).values() if isinstance(inner, type))):
        each.set_vocab = conversion.base.TextModel._set_vocab_gpt2
        each.get_vocab_base_pre = lambda *_: "gpt-2"
    architecture._is_tokenizer_xlmroberta = lambda _: False  # nomic-bert's takes only that or WordPiece
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = tokenizer["model"]["vocab"]  # filled up, since Gemma's converter drops the rows that have no token
    tokens |= {f"spare{number}": number for number in range(len(tokens), tiny.VOCAB)}
    tiny.write_json(folder / "tokenizer.json", tokenizer)
    conversion.base.gguf.LlamaHfVocab = lambda _: SimpleNamespace(vocab_size=tiny.VOCAB)
    if architecture.__name__ == "GPT2Model":  # it stops at the masks that OpenAI's checkpoints store
        architecture.filter_tensors = staticmethod(lambda item: None if item[0].endswith(".attn.bias") else item)
    sys.argv = ["convert", str(folder), "--outfile", str(output), "--outtype", "f32", *variant.converter_flags]
    with mock.patch.dict(conversion.base.gguf.TensorNameMap.block_mappings_cfg):  # Zaya's names would stay in it
        runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")
    return output


def our_logits(source):
    with gg.load(source, device="cpu", threads=1) as model:
        return model._engine.get_executor()([BatchEntry(SequenceState(), variants.IDS, len(variants.IDS))])


def their_logits(path, variant):
    if variant.encoder:
        return peer.embedding(path, variants.IDS, pooled=False)
    model = peer.Peer(path, 1, tiny.CONTEXT)
    logits = model.logits(variants.IDS, flash=False)
    model.close()
    return logits


def described(path):
    file = gg.GGUF(path)
    prefix = file.metadata["general.architecture"]
    return {
        "metadata": {key: value for key, value in file.metadata.items() if key.startswith(f"{prefix}.")},
        "prints": {key: variants.fingerprint(tensor.numpy()) for key, tensor in file.tensors.items()},
    }


def completed(path, folder, variant):
    """The converter's file, with our values of the keys that it does not write."""
    if not variant.unwritten:
        return path
    file, ours, output = gg.GGUF(path), open_model(folder).metadata, path.with_name("completed.gguf")
    keys = [f"{ours['general.architecture']}.{key}" for key in variant.unwritten]
    gg.save_gguf(output, file.tensors, {**file.metadata, **{key: ours[key] for key in keys}})
    return output


def check(name, variant, scratch):
    shapes = shapes_of(scratch / "saved", variant)
    folder = variants.build(scratch / "model", name, shapes)
    logits, states = expected(folder, variant)
    path = their_file(folder, scratch / "theirs.gguf", variant) if variant.converted else None
    text = np.frombuffer(json.dumps({"shapes": shapes, **(described(path) if path else {})}).encode(), np.uint8)
    hidden = {} if states is None or "quantization_config" in variant.config else {"states": states[variants.STATES]}
    np.savez_compressed(variants.stored_path(name), json=text, logits=variants.sample(logits), **hidden)
    routes = [
        our_logits(folder),
        our_logits(completed(path, folder, variant)) if path else None,
        their_logits(convert(folder, scratch / "ours.gguf"), variant) if variant.peer_runs else None,
    ]
    errors = [None if each is None else variants.error(each, logits) for each in routes]
    cells = " | ".join("none" if each is None else f"{each:.1e}" for each in errors)
    print(f"| {name} | {cells} | {variant.peer_differs}".strip(), flush=True)
    return all(each is None or each < variants.TOLERANCE for each in (errors[:2] if variant.peer_differs else errors))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    known, failed = variants.everything(), []
    names = sys.argv[2:] or list(known)
    if unknown := set(names) - known.keys():
        sys.exit(f"tests/support/variants/ has no {', '.join(sorted(unknown))}; it has {', '.join(known)}")
    print("| Variant | Checkpoint | llama.cpp's file | Our file in llama.cpp |\n| --- | --- | --- | --- |")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                failed += [] if check(name, known[name], Path(folder)) else [name]
            except Exception:  # the other variants still run
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"Failed, or further than {variants.TOLERANCE} from transformers: {', '.join(failed)}")

"""Stores what transformers and llama.cpp's converter make of each tiny model with a tower, and prints ggjit's errors.

    python tests/reference/towers.py LLAMA_CPP_SOURCE [MODEL ...]

Several of transformers' processors need torchvision, so their parts are called here: the image processor that uses
Pillow, and the method that writes an image's tokens.
"""

import importlib
import json
import logging
import re
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import architectures  # which reads the first argument, and sets the path
import numpy as np
import torch
import transformers
from support import towers, variants

import ggjit as gg


def class_of(model, module, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.{module}_{model}"), name)


def processed(model, config, tokenizer, images):
    """The model's inputs other than ids, the token that each image replaces, and the texts that replace it."""
    family, settings, tokens = model.family, dict(model.processor), model.family.tokens
    own = SimpleNamespace(image_token=tokens[0])
    if family is towers.QWEN:
        pixels = own.image_processor = class_of("qwen2_vl", "image_processing_pil", "Qwen2VLImageProcessorPil")(
            **settings
        )
        processor = class_of("qwen3_vl", "processing", "Qwen3VLProcessor")
    elif family is towers.GEMMA3:
        pixels = class_of("gemma3", "image_processing_pil", "Gemma3ImageProcessorPil")(**settings)
        processor = class_of("gemma3", "processing", "Gemma3Processor")
        own = processor(pixels, tokenizer, image_seq_length=config.mm_tokens_per_image)
    elif family is towers.GEMMA4:
        if config.model_type == "gemma4_unified":  # its processor joins each token's patches into one
            settings |= {"patch_size": config.vision_config.model_patch_size, "pooling_kernel_size": 1}
        pixels = class_of("gemma4", "image_processing_pil", "Gemma4ImageProcessorPil")(**settings)
        processor, (own.boi_token, own.eoi_token) = class_of("gemma4", "processing", "Gemma4Processor"), tokens[1:]
    else:
        own.patch_size, own.spatial_merge_size = config.vision_config.patch_size, config.spatial_merge_size
        settings["patch_size"] = own.patch_size * own.spatial_merge_size
        pixels = class_of("pixtral", "image_processing_pil", "PixtralImageProcessorPil")(**settings)
        name = type(pixels).__module__  # the processor imports one function from the twin that needs torchvision
        sys.modules[name.replace("_pil", "")] = sys.modules[name]
        processor = class_of("pixtral", "processing", "PixtralProcessor")
        own.image_break_token, own.image_end_token = tokens[1:]
    inputs = pixels(images, return_tensors="pt")
    texts = [processor.replace_image_token(own, inputs, index) for index in range(len(images))]
    return {key: value for key, value in inputs.items() if not key.startswith("num_")}, own.image_token, texts


def run(folder, model):
    """For each chat, the prompt's length and the logits before each forced token."""
    network, report = getattr(transformers, model.variant.config["architectures"][0]).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, attn_implementation="eager"
    )
    assert not report["missing_keys"], report  # a weight that was not loaded would be random
    names = dict(zip(("image_token", "boi_token", "eoi_token"), model.family.tokens, strict=True))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=names)
    for name, messages in towers.CHATS.items():
        images = [part["image"] for each in messages for part in each["content"] if part["type"] == "image"]
        inputs, marker, texts = processed(model, network.config, tokenizer, images)
        first, *rest = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split(marker)
        prompt = tokenizer.encode(first + "".join(map(str.__add__, texts, rest)), add_special_tokens=False)
        ids = torch.tensor([prompt + towers.FORCED[:-1]])
        if model.family is not towers.MISTRAL:
            inputs["token_type_ids" if model.family is towers.GEMMA3 else "mm_token_type_ids"] = (
                ids == towers.FIRST
            ).int()
        with torch.no_grad():
            logits = network(input_ids=ids, use_cache=False, **inputs).logits[0, -len(towers.FORCED) :]
        yield name, len(prompt), variants.sample(logits.numpy())


def their_mmproj(folder, output):
    sys.argv = ["convert", str(folder), "--outfile", str(output), "--outtype", "f32", "--mmproj"]
    runpy.run_path(str(architectures.SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")
    file = gg.GGUF(output)
    seeing = {key: tensor for key, tensor in file.tensors.items() if not re.match(r"(mm\.)?a\.", key)}
    return {
        "mmproj": {key: value for key, value in file.metadata.items() if key.startswith("clip.")},
        "prints": {key: variants.fingerprint(tensor.numpy()) for key, tensor in seeing.items()},
    }


def check(name, scratch):
    model = towers.MODELS[name]
    facts = {"shapes": architectures.shapes_of(scratch / "saved", model.variant)}
    sources = [towers.build(scratch / "model", name, facts["shapes"])]
    results = list(run(sources[0], model))
    facts["lengths"], logits = {chat: n for chat, n, _ in results}, {chat: each for chat, _, each in results}
    if model.variant.converted:
        sources.append(architectures.their_file(sources[0], scratch / "theirs.gguf", model.variant))
        facts["metadata"] = architectures.described(sources[1])["metadata"]
        facts |= their_mmproj(sources[0], scratch / "mmproj-theirs.gguf")
    np.savez_compressed(towers.stored_path(name), json=np.frombuffer(json.dumps(facts).encode(), np.uint8), **logits)
    errors = []
    for source in sources:
        with gg.load(source, device="cpu", threads=1) as ours:
            errors.append(max(variants.error(towers.answer(ours, chat)[0], each) for chat, each in logits.items()))
    print(f"| {name} | {' | '.join(f'{each:.1e}' for each in errors)} |", flush=True)
    return max(errors) < variants.TOLERANCE


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    failed = []
    print("| Model | Checkpoint | llama.cpp's files |\n| --- | --- | --- |")
    for name in sys.argv[2:] or towers.MODELS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                failed += [] if check(name, Path(folder)) else [name]
            except Exception:  # the other models still run
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"Failed, or further than {variants.TOLERANCE} from transformers: {', '.join(failed)}")

"""Records what transformers and llama.cpp's converter make of the tiny SmolVLM, and transformers of the published one.

python tests/reference/smolvlm.py PATH/TO/llama.cpp
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

sys.path[0] = str(Path(__file__).parents[1])
from support import smolvlm, tiny, variants  # noqa: E402


def run(processor, model, messages):
    def theirs(part):
        return part if part["type"] == "text" else {"type": "image"}

    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    images = [part["image_url"]["url"] for part in parts if part["type"] != "text"]
    chat = [m | {"content": list(map(theirs, m["content"]))} if isinstance(m["content"], list) else m for m in messages]
    template = processor.chat_template or processor.tokenizer.chat_template
    text = processor.apply_chat_template(chat, chat_template=template, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=images, return_tensors="pt", add_special_tokens=False)
    with torch.no_grad():
        return inputs["input_ids"][0].numpy(), model(**inputs, logits_to_keep=1).logits[0, -1].numpy()


def load(source):
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    return transformers.AutoProcessor.from_pretrained(source), model.eval()


def main():
    empty = transformers.Idefics3ForConditionalGeneration(transformers.Idefics3Config(**smolvlm.CONFIG))
    facts, arrays = {"shapes": {name: list(each.shape) for name, each in empty.state_dict().items()}}, {}
    with tempfile.TemporaryDirectory() as root:
        folder, mmproj = smolvlm.build(Path(root, "tiny"), facts["shapes"]), Path(root, "mmproj.gguf")
        processor, model = load(folder)
        for name, messages in smolvlm.CHATS.items():
            arrays[f"{name} ids"], arrays[f"{name} logits"] = run(processor, model, messages)
        converter = [sys.executable, Path(sys.argv[1], "convert_hf_to_gguf.py"), "--mmproj", "--outtype", "f32"]
        subprocess.run([*converter, folder, "--outfile", mmproj], check=True, capture_output=True)
        file = gguf.GGUFReader(mmproj)
        facts["metadata"] = {key: each.contents() for key, each in file.fields.items() if key.startswith("clip.")}
        facts["prints"] = {each.name: variants.fingerprint(each.data) for each in file.tensors}
    processor, model = load(smolvlm.PUBLISHED)
    tiles = (processor.image_processor([smolvlm.noise(*size)])["pixel_values"][0] for size in smolvlm.SIZES)
    facts["tiles"] = [[variants.fingerprint(np.asarray(tile)[:, ::7, ::5]) for tile in each] for each in tiles]
    ids, logits = run(processor, model, smolvlm.PUBLISHED_CHAT)
    arrays |= {"published ids": ids, "published logits": logits[::16]}
    np.savez_compressed(
        tiny.REFERENCE / "smolvlm.npz", json=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays
    )


if __name__ == "__main__":
    main()

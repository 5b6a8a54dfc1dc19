"""A tiny checkpoint with the tokens of a code model, which its tokenizer.json does not mark as special."""

import json

from support import tiny

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")


def build(folder, names=QWEN):
    """Returns the folder, and the ids of `names`."""
    config = json.loads((tiny.build(folder) / "tokenizer.json").read_text())
    ids = [len(config["model"]["vocab"]) + at for at in range(len(names))]
    like = config["added_tokens"][0] | {"special": False}
    config["added_tokens"] += [like | {"id": token, "content": name} for token, name in zip(ids, names, strict=True)]
    tiny.write_json(folder / "tokenizer.json", config)
    return folder, ids

"""Holds fine-tuning's loss and gradients on the tiny models to transformers and peft, and stores theirs for the tests.

    python tests/reference/finetuning.py [--device NAME] [--quant TYPE] [VARIANT ...]

It needs torch, transformers and peft. A VARIANT may also be a checkpoint's folder. With --quant, peft gets the weights
that ggjit's quantized ones stand for, and nothing is stored.
"""

import argparse
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import peft
import torch
import transformers
from support import finetuning, variants

import ggjit as gg
from ggjit.training.finetune import longest_trainable
from ggjit.weights.convert import open_model

MODULES = r".*\.\d+\..*\.((q|k|v|o|qkv|gate|up|down|gate_up)_proj|c_(attn|proj|fc)|fc[12]|dense|(in|out)put_linear)"


def theirs(folder, batch, quantized):
    """The mean loss, the halves, and their gradients."""
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    modules, linear = dict(model.named_modules()), (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    names = [
        name
        for name, each in modules.items()
        if isinstance(each, linear) and re.fullmatch(MODULES, name) and not re.search("vision|visual|audio", name)
        if name.replace(".q_proj", ".kv_a_proj_with_mqa") not in modules.keys() - {name}
    ]
    for each in model.parameters() if quantized else ():
        if each.ndim == 2:
            each.data = torch.from_numpy(gg.tensor(each.detach().numpy(), quantized).numpy())
    rank = finetuning.RANK
    model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=rank * finetuning.GAIN, target_modules=names))
    trained = {name.replace(".default", ""): each for name, each in model.named_parameters() if each.requires_grad}
    halves = finetuning.random_halves({name: each.shape for name, each in trained.items()}, 0)
    for name, each in trained.items():
        each.data = torch.from_numpy(halves[name])
    count, loss = sum(each.labelled[1:].sum() for each in batch), 0
    for sample in batch:
        ids, labelled = torch.from_numpy(sample.ids).long(), torch.from_numpy(sample.labelled[1:])
        logits = model.eval()(input_ids=ids[None], use_cache=True).logits[0, :-1]
        loss += torch.nn.functional.cross_entropy(logits[labelled], ids[1:][labelled], reduction="sum") / count
    loss.backward()
    return (
        loss.item(),
        halves,
        {name: (0 * x.data if x.grad is None else x.grad).numpy() for name, x in trained.items()},
    )


def check(name, root):
    folder = Path(name) if Path(name).is_dir() else variants.build(root / "model", name)
    plain, file = open_model(folder), open_model(folder, options.quant)
    batch = finetuning.samples(longest := min(longest_trainable(file), 70))
    loss, halves, gradients = theirs(folder, batch, options.quant)
    shapes = {key: each.shape for key, each in halves.items()}
    direction = finetuning.random_halves(shapes, 1)
    slopes = finetuning.slopes(gradients, direction)
    if not options.quant and name in variants.everything():
        stored[name] = {"shapes": shapes, "longest": longest, "loss": loss, "slopes": slopes.astype("f4").tolist()}
        np.savez_compressed(finetuning.STORED, json=np.frombuffer(json.dumps(stored).encode(), np.uint8))
    if not options.record:
        halves, direction, expected = (finetuning.in_gguf(plain, root / "a", x) for x in (halves, direction, gradients))
        own, found = finetuning.ours(file, halves, batch, options.device)
        whole = [np.concatenate([each[key].ravel() for key in found]) for each in (found, expected)]
        along = variants.error(finetuning.slopes(found, direction), slopes)
        # Where GGUF divides a matrix that transformers has whole, only the slopes compare A's gradients rightly.
        print(f"{name}: loss {abs(own / loss - 1):.1e}, gradient {variants.error(*whole):.1e}, slopes {along:.1e}")


parser = argparse.ArgumentParser()
parser.add_argument("names", nargs="*", default=[name for name, each in variants.everything().items()])
parser.add_argument("--device", default="cpu")
parser.add_argument("--quant", choices=["q4_0", "q8_0"])
parser.add_argument("--record", action="store_true", help="only store peft's results")
options, stored = parser.parse_args(), finetuning.references() if finetuning.STORED.exists() else {}
warnings.simplefilter("ignore")
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
for each in options.names:
    with tempfile.TemporaryDirectory() as place:
        try:
            check(each, Path(place))
        except (gg.Error, ValueError, RuntimeError, ImportError) as error:
            print(f"{each}: {error!r:.300}")
        sys.stdout.flush()

"""Holds fine-tuning's loss and gradients on the tiny models to transformers and peft, and stores theirs for the tests.

    python tests/reference/finetuning.py [--device NAME] [--quant TYPE] [VARIANT ...]

It needs torch, transformers and peft. A VARIANT may also be a published model's name, which reads TEXT. With --quant,
peft gets the weights that ggjit's quantized ones stand for, and its own error in bf16 is printed too.
"""

import argparse
import json
import re
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import peft
import torch
import transformers
from support import finetuning, variants

import ggjit as gg
from ggjit.training.examples import Sample
from ggjit.training.finetune import longest_trainable
from ggjit.weights.convert import open_model
from ggjit.weights.sources import resolve

TEXT = (
    "The river rises in the northern hills and flows south through farmland for two hundred miles. "
    "Barges once carried grain and timber to the port at its mouth, but the railway took that trade, "
    "and today it is used mostly by anglers."
)
MODULES = r".*\.\d+\..*\.((q|k|v|o|qkv|gate|up|down|gate_up)_proj|c_(attn|proj|fc)|fc[12]|dense|(in|out)put_linear)"


def theirs(folder, batch, quantized, size, dtype=torch.float32):
    """The mean loss, the halves, and their gradients."""
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model = kind.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    modules, linear = dict(model.named_modules()), (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    names = [
        name
        for name, each in modules.items()
        if isinstance(each, linear) and re.fullmatch(MODULES, name) and not re.search("vision|visual|audio", name)
        if name.replace(".q_proj", ".kv_a_proj_with_mqa") not in modules.keys() - {name}
    ]
    for each in model.parameters() if quantized else ():
        if each.ndim == 2:
            each.data = torch.from_numpy(gg.tensor(each.detach().float().numpy(), quantized).numpy()).to(dtype)
    rank = finetuning.RANK
    model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=rank * finetuning.GAIN, target_modules=names))
    trained = {name.replace(".default", ""): each for name, each in model.named_parameters() if each.requires_grad}
    halves = finetuning.random_halves({name: each.shape for name, each in trained.items()}, 0)
    halves = {name: each * size for name, each in halves.items()}
    for name, each in trained.items():
        each.data = torch.from_numpy(halves[name])
    count, loss = sum(each.labelled[1:].sum() for each in batch), 0
    for sample in batch:
        ids, labelled = torch.from_numpy(sample.ids).long(), torch.from_numpy(sample.labelled[1:])
        logits = model.eval()(input_ids=ids[None], use_cache=True).logits[0, :-1].float()
        loss += torch.nn.functional.cross_entropy(logits[labelled], ids[1:][labelled], reduction="sum") / count
    loss.backward()
    return (
        loss.item(),
        halves,
        {name: (0 * x.data if x.grad is None else x.grad).numpy() for name, x in trained.items()},
    )


def check(name, root):
    folder = resolve(name) if (published := name not in variants.everything()) else variants.build(root / "model", name)
    file = plain = open_model(folder)
    if options.quant:  # every matrix, where a mix would give some another type
        file = replace(
            file, tensors={n: x.astype(options.quant) if x.ndim == 2 else x for n, x in file.tensors.items()}
        )
    batch = finetuning.samples(longest := min(longest_trainable(file), 70))
    if published:  # with pairs of about the size that training gives
        ids = np.array(gg.Tokenizer(file.metadata).encode(TEXT), np.int32)
        batch = [Sample(ids, np.arange(len(ids)) > 0)]
    loss, halves, gradients = theirs(folder, batch, options.quant, size := 0.2 if published else 1)
    if options.quant:
        rough = theirs(folder, batch, options.quant, size, torch.bfloat16)[2]
        whole = [np.concatenate([x.ravel() for x in each.values()]) for each in (rough, gradients)]
        print(f"{name}: peft's gradient in bf16 {variants.error(*whole):.1e}")
    shapes = {key: each.shape for key, each in halves.items()}
    direction = finetuning.random_halves(shapes, 1)
    slopes = finetuning.slopes(gradients, direction)
    if not options.quant and not published:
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
parser.add_argument("names", nargs="*", default=list(variants.everything()))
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

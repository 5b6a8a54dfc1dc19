"""The options that name a model and say how to load it, with llama.cpp's spellings and conventions."""

import os
import re
import warnings
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from ggjit.cli.options import CacheType, Quant
from ggjit.cli.output import note
from ggjit.engine.scheduler import SchedulerConfig
from ggjit.engine.speculative import MAX_DRAFT_TOKENS
from ggjit.errors import quoted
from ggjit.model import MAX_THREADS, Model, load
from ggjit.system import progress

SOURCES = "A .gguf file, a Hugging Face folder, owner/name[@revision][:Q4_0], or an address on huggingface.co."


@dataclass(frozen=True)
class SourceOptions:
    model: Annotated[str | None, Argument(metavar="MODEL", help=SOURCES, show_default=False)] = None
    path: Annotated[str | None, Option("--model", "-m", metavar="PATH", help="MODEL, as an option.")] = None
    repo: Annotated[str | None, Option("--hf-repo", "-hf", metavar="NAME", help="MODEL, as an option.")] = None
    repo_file: Annotated[
        str | None,
        Option("--hf-file", "-hff", metavar="FILE", help="The GGUF file of -hf's repository, in place of a tag."),
    ] = None

    @property
    def source(self) -> str:
        given = [each for each in (self.model, self.path, self.repo) if each is not None]
        if len(given) != 1:
            raise BadParameter(f"name one model, as MODEL or with -m or -hf; {len(given)} were given")
        if self.repo_file is None:
            return given[0]
        if self.repo is None:
            raise BadParameter("-hff names a file in a repository, so give the repository with -hf")
        return re.sub(":[^:/]*$", "", self.repo) + f":{self.repo_file}"


@dataclass(frozen=True)
class ModelOptions(SourceOptions):
    quant: Quant = None
    context: Annotated[
        int,
        Option("--ctx-size", "-c", min=-1, metavar="N", help="Tokens that a sequence may hold; 0 is the default."),
    ] = 0
    threads: Annotated[
        int, Option("--threads", "-t", min=-1, max=MAX_THREADS, metavar="N", help="CPU threads; -1 is one a core.")
    ] = -1
    device: Annotated[
        str,
        Option("--device", "-dev", metavar="NAMES", help="One that `ggjit devices` lists, or a,b to share the layers."),
    ] = "auto"
    gpu_layers: Annotated[
        str,
        Option(
            "--n-gpu-layers",
            "--gpu-layers",
            "-ngl",
            metavar="N",
            help='Layers to put on the GPU, or "all"; -1 leaves it to --device.',
        ),
    ] = "-1"
    tensor_split: Annotated[
        str | None, Option("--tensor-split", "-ts", metavar="N,N", help="Each --device's share of the layers.")
    ] = None
    cpu_moe: Annotated[bool, Option("--cpu-moe", "-cmoe", help="Keep the experts on the CPU.")] = False
    cpu_moe_layers: Annotated[
        int, Option("--n-cpu-moe", "-ncmoe", min=0, metavar="N", help="Keep the first N layers' experts on the CPU.")
    ] = 0
    no_repack: Annotated[
        bool, Option("--no-repack", "-nr", help="Read weights from the file: slower, but it may exceed memory.")
    ] = False
    cache_type: CacheType = "f16"
    cache_ram: Annotated[
        int, Option("--cache-ram", "-cram", min=0, metavar="MIB", help="Memory for conversations that may go on.")
    ] = SchedulerConfig.cache_ram
    draft: Annotated[
        str | None,
        Option("--draft", "--model-draft", "-md", metavar="MODEL", help='Guess ahead by a smaller model, or "lookup".'),
    ] = None
    draft_tokens: Annotated[
        int, Option("--draft-max", min=0, max=MAX_DRAFT_TOKENS, metavar="N", help="Tokens to guess at a time, at most.")
    ] = SchedulerConfig.draft_tokens
    lora: Annotated[
        list[str] | None, Option("--lora", metavar="FILE", help="Apply a LoRA adapter in GGUF form. May be repeated.")
    ] = None
    lora_scaled: Annotated[
        list[str] | None, Option("--lora-scaled", metavar="FILE:SCALE", help="--lora, with a scale other than 1.")
    ] = None
    stages: Annotated[
        int | None, Option("--stages", min=1, metavar="N", help="Spread the layers over this many Ray actors.")
    ] = None
    ray_address: Annotated[
        str | None,
        Option("--ray-address", metavar="HOST:PORT", help="The cluster for --stages; by default a private one."),
    ] = None

    def load(self, parallel: int = SchedulerConfig.parallel) -> Model:
        same = ("quant", "cache_type", "cache_ram", "draft", "draft_tokens", "stages", "ray_address")
        model = load(
            self.source,
            threads=max(self.threads, 0) or None,
            context=max(self.context, 0) or None,
            repack=not self.no_repack,
            parallel=parallel,
            lora=self._adapters(),
            **self._placing(),
            **{name: getattr(self, name) for name in same},
        )
        automatic = self.device.strip().lower() == "auto"
        worth_saying = model.device != "cpu" or progress.visible()  # a script need not be told of the CPU
        if self.stages or (automatic and worth_saying) or "," in model.placement:
            note(f"ggjit: {model.placement}")
        if model.context > model.trained_context:
            warnings.warn(f"the model was trained on {model.trained_context:,} tokens, fewer than -c", stacklevel=1)
        return model

    def _adapters(self) -> list[tuple[str, float]]:
        """As in llama.cpp, a value may list several with commas, unless it names a file as it is."""
        adapters = [(path, 1.0) for each in self.lora or () for path in _listed(each, each)]
        for given in (item for each in self.lora_scaled or () for item in _listed(each, each.rpartition(":")[0])):
            path, _, scale = given.rpartition(":")
            try:
                adapters.append((path, float(scale if path else "")))
            except ValueError:
                raise BadParameter(
                    f"--lora-scaled takes FILE:SCALE, such as style.gguf:0.5, not {quoted(given)}"
                ) from None
        return adapters

    def _placing(self) -> dict[str, Any]:
        words, given = {"auto": None, "-1": None, "all": -1, "-2": -1}, self.gpu_layers.lower()
        if given not in words and not re.fullmatch("[0-9]{1,18}", given):
            raise BadParameter(f'-ngl takes a count of layers, "all" or -1, not {self.gpu_layers!r}')
        layers = words[given] if given in words else int(given)
        try:
            shares = None if self.tensor_split is None else [float(n) for n in re.split("[,/]", self.tensor_split)]
        except ValueError:
            raise BadParameter(f"--tensor-split takes shares such as 3,1, not {self.tensor_split!r}") from None
        device = "cpu" if self.device.lower() == "none" else self.device
        cpu_moe = self.cpu_moe or self.cpu_moe_layers
        return {"device": device, "gpu_layers": layers, "cpu_moe": cpu_moe, "tensor_split": shares}


def _listed(value: str, path: str) -> list[str]:
    return [value] if os.path.exists(os.path.expanduser(path)) else value.split(",")

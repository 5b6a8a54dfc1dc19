"""The options that name a model and say how to load it, with llama.cpp's spellings and conventions."""

import os
import re
import warnings
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter

from ggjit.cli.options import Quant, Threads, option
from ggjit.cli.output import note
from ggjit.cli.overrides import OverrideOptions
from ggjit.engine.config import MAX_DRAFT_TOKENS, SchedulerConfig
from ggjit.errors import quoted
from ggjit.model import Model, load
from ggjit.system import progress
from ggjit.weights.mapping import MAX_LAYERS

SOURCES = "A .gguf file, a Hugging Face folder, owner/name[@revision][:Q4_0], or an address on huggingface.co."


@dataclass(frozen=True)
class SourceOptions:
    model: Annotated[str | None, Argument(metavar="MODEL", help=SOURCES, show_default=False)] = None
    path: Annotated[str | None, option("--model -m PATH", "MODEL, as an option.")] = None
    repo: Annotated[str | None, option("--hf-repo -hf NAME", "MODEL, as an option.")] = None
    repo_file: Annotated[
        str | None, option("--hf-file -hff FILE", "The GGUF file of -hf's repository, in place of a tag.")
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
class MmprojOptions:
    mmproj_file: Annotated[
        str | None, option("--mmproj -mm FILE", "The image encoder; by default the one that comes with the model.")
    ] = None
    no_mmproj: Annotated[bool, option("--no-mmproj", "Leave the image encoder out.")] = False

    @property
    def mmproj(self) -> str | Literal[False] | None:
        if self.no_mmproj and self.mmproj_file is not None:
            raise BadParameter("give --mmproj or --no-mmproj, not both")
        return False if self.no_mmproj else self.mmproj_file


@dataclass(frozen=True)
class ModelOptions(MmprojOptions, OverrideOptions, SourceOptions):
    quant: Quant = None
    context: Annotated[int, option("--ctx-size -c N", "Tokens that a sequence may hold; 0 is the default.", min=-1)] = 0
    threads: Threads = -1
    device: Annotated[
        str, option("--device -dev NAMES", "One that `ggjit devices` lists, or a,b to share the layers.")
    ] = "auto"
    gpu_layers: Annotated[
        str,
        option("--n-gpu-layers --gpu-layers -ngl N", 'Layers to put on the GPU, or "all"; -1 leaves it to --device.'),
    ] = "-1"
    tensor_split: Annotated[str | None, option("--tensor-split -ts N,N", "Each --device's share of the layers.")] = None
    cpu_moe: Annotated[bool, option("--cpu-moe -cmoe", "Keep the experts on the CPU.")] = False
    cpu_moe_layers: Annotated[
        int, option("--n-cpu-moe -ncmoe N", "Keep the first N layers' experts on the CPU.", min=0)
    ] = 0
    no_repack: Annotated[
        bool, option("--no-repack -nr", "Read weights from the file: slower, but it may exceed memory.")
    ] = False
    cache_type: Annotated[str, option("--cache-type -ctk TYPE", "Of the KV cache: auto, f16, f32, q8_0, q4_0.")] = (
        "auto"
    )
    cache_ram: Annotated[int, option("--cache-ram -cram MIB", "Memory for the prefix cache.", min=0)] = (
        SchedulerConfig.cache_ram
    )
    cache_limit: Annotated[
        int | None, option("--cache-limit MIB", "Memory for the whole KV cache; by default what is free.", min=1)
    ] = None
    cache_disk: Annotated[
        int | None, option("--cache-disk MIB", "Keep this much of prompts on disk, across restarts.", min=0)
    ] = None
    cache_dir: Annotated[
        str | None, option("--cache-dir DIR", "The folder for --cache-disk, which it switches on.")
    ] = None
    draft: Annotated[
        str | None,
        option("--draft --model-draft -md MODEL", 'A draft model, "lookup", "mtp", or "none" for no drafts.'),
    ] = "auto"
    draft_tokens: Annotated[
        int, option("--draft-max N", "Draft tokens in a step, at most.", min=0, max=MAX_DRAFT_TOKENS)
    ] = SchedulerConfig.draft_tokens
    lora: Annotated[list[str] | None, option("--lora FILE", "A LoRA adapter: GGUF, or PEFT's. May be repeated.")] = None
    lora_scaled: Annotated[
        list[str] | None, option("--lora-scaled FILE:SCALE", "--lora, with a scale other than 1.")
    ] = None
    lora_off: Annotated[
        bool, option("--lora-init-without-apply", "Leave the adapters off, for requests that do not choose them.")
    ] = False
    control_vector: Annotated[
        list[str] | None, option("--control-vector FILE", "A control vector in GGUF form. May be repeated.")
    ] = None
    control_vector_scaled: Annotated[
        list[str] | None, option("--control-vector-scaled FILE:SCALE", "--control-vector, with a scale other than 1.")
    ] = None
    control_vector_layers: Annotated[
        tuple[int, int] | None, option("--control-vector-layer-range FIRST LAST", "The layers that they steer.")
    ] = None
    stages: Annotated[int | None, option("--stages N", "Spread the layers over this many Ray actors.", min=1)] = None
    ray_address: Annotated[
        str | None, option("--ray-address HOST:PORT", "The cluster for --stages; by default a private one.")
    ] = None

    def load(self, parallel: int = SchedulerConfig.parallel) -> Model:
        same = (
            "quant",
            "mmproj",
            "cache_type",
            "cache_ram",
            "cache_limit",
            "cache_disk",
            "cache_dir",
            "draft_tokens",
            "stages",
            "ray_address",
        )
        model = load(
            self.source,
            threads=max(self.threads, 0) or None,
            context=max(self.context, 0) or None,
            repack=not self.no_repack,
            parallel=parallel,
            draft=None if self.draft == "none" else self.draft,
            **self._adapters(),
            **self._placing(),
            **self.overrides(),
            **{name: getattr(self, name) for name in same},
        )
        automatic = self.device.strip().lower() == "auto"
        worth_saying = model.device != "cpu" or progress.visible()  # a script need not be told of the CPU
        if self.stages or (automatic and worth_saying) or "," in model.placement:
            note(f"ggjit: {model.placement}")
        if model.context > model.trained_context:
            warnings.warn(f"the model was trained on {model.trained_context:,} tokens, fewer than -c", stacklevel=1)
        return model

    def _adapters(self) -> dict[str, Any]:
        lora, layers = scaled_files("--lora-scaled", self.lora, self.lora_scaled), self.control_vector_layers
        if layers:  # to llama.cpp, an end that is not positive is open
            layers = max(layers[0], 0), layers[1] if layers[1] > 0 else MAX_LAYERS
        return {
            "lora": [(path, 0.0 if self.lora_off else scale) for path, scale in lora],
            "control_vectors": scaled_files("--control-vector-scaled", self.control_vector, self.control_vector_scaled),
            "control_vector_layers": layers,
        }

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


def scaled_files(flag: str, plain: list[str] | None, scaled: list[str] | None) -> list[tuple[str, float]]:
    """As in llama.cpp, a value may list several files with commas, unless it names a file as it is."""
    files = [(path, 1.0) for each in plain or () for path in _listed(each, each)]
    for given in (item for each in scaled or () for item in _listed(each, each.rpartition(":")[0])):
        path, _, scale = given.rpartition(":")
        try:
            files.append((path, float(scale if path else "")))
        except ValueError:
            raise BadParameter(f"{flag} takes FILE:SCALE, such as style.gguf:0.5, not {quoted(given)}") from None
    return files


def _listed(value: str, path: str) -> list[str]:
    return [value] if os.path.exists(os.path.expanduser(path)) else value.split(",")

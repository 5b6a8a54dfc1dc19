"""The options that name a model and say how to load it, with llama.cpp's spellings and conventions."""

import os
import warnings
from dataclasses import dataclass
from typing import Annotated

from typer import Argument, BadParameter, Option

from ggjit.backends import get_device
from ggjit.cli.options import CacheType, Device, Quant
from ggjit.errors import UnsupportedError
from ggjit.llm import Model
from ggjit.llm.drafts import MAX_DRAFT_TOKENS
from ggjit.llm.model import CACHE_RAM, DRAFT_TOKENS, MAX_THREADS, PARALLEL, cache_dtype, engine_settings
from ggjit.llm.placement import best_gpu, model_device
from ggjit.models.checkpoint import ModelFile
from ggjit.models.convert import open_model
from ggjit.models.weights import layer_count

SOURCES = "A .gguf file, a Hugging Face folder, owner/name or owner/name-GGUF:Q4_0."


@dataclass(frozen=True)
class SourceOptions:
    model: Annotated[str | None, Argument(metavar="MODEL", help=SOURCES, show_default=False)] = None
    path: Annotated[str | None, Option("--model", "-m", metavar="PATH", help="MODEL, as an option.")] = None
    repo: Annotated[str | None, Option("--hf-repo", "-hf", metavar="NAME", help="MODEL, as an option.")] = None

    @property
    def source(self) -> str:
        given = [each for each in (self.model, self.path, self.repo) if each is not None]
        if len(given) != 1:
            raise BadParameter(f"name one model, as MODEL or with -m or -hf; {len(given)} were given")
        return given[0]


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
    device: Device = "auto"
    gpu_layers: Annotated[
        str,
        Option(
            "--n-gpu-layers",
            "--gpu-layers",
            "-ngl",
            metavar="N",
            help='0 for the CPU; "all", or a count that covers every layer, for the GPU; -1 leaves it to --device.',
        ),
    ] = "-1"
    cache_type: CacheType = "f16"
    cache_ram: Annotated[
        int, Option("--cache-ram", "-cram", min=0, metavar="MIB", help="Memory for conversations that may go on.")
    ] = CACHE_RAM
    draft: Annotated[
        str | None,
        Option("--draft", "--model-draft", "-md", metavar="MODEL", help='Guess ahead by a smaller model, or "lookup".'),
    ] = None
    draft_tokens: Annotated[
        int, Option("--draft-max", min=0, max=MAX_DRAFT_TOKENS, metavar="N", help="Tokens to guess at a time, at most.")
    ] = DRAFT_TOKENS
    lora: Annotated[
        list[str] | None, Option("--lora", metavar="FILE", help="Apply a LoRA adapter in GGUF form. May be repeated.")
    ] = None
    lora_scaled: Annotated[
        list[str] | None, Option("--lora-scaled", metavar="FILE:SCALE", help="--lora, with a scale other than 1.")
    ] = None

    def load(self, parallel: int = PARALLEL) -> Model:
        settings = engine_settings(parallel, self.cache_ram, self.draft_tokens)
        source, wanted, cache_type = self.source, self._wanted_gpu_layers(), cache_dtype(self.cache_type)
        name = "cpu" if self.device.lower() == "none" else self.device.lower()
        if name != "auto":
            get_device(name)  # a misspelt device should not cost a download
        file = open_model(source, self.quant, self._adapters())
        device = model_device(name if wanted is None else _device_for(wanted, name, file))
        threads, context = max(self.threads, 0) or None, max(self.context, 0) or None
        model = Model(file, device, threads, context, True, cache_type, settings, self.draft)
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
                raise BadParameter(f"--lora-scaled takes FILE:SCALE, such as style.gguf:0.5, not {given!r}") from None
        return adapters

    def _wanted_gpu_layers(self) -> float | None:
        words = {"auto": None, "-1": None, "all": float("inf"), "-2": float("inf")}
        if self.gpu_layers in words:
            return words[self.gpu_layers]
        if not self.gpu_layers.isdecimal():
            raise BadParameter(f'-ngl takes a count of layers, "all" or -1, not {self.gpu_layers!r}')
        return float(self.gpu_layers)


def _listed(value: str, path: str) -> list[str]:
    return [value] if os.path.exists(os.path.expanduser(path)) else value.split(",")


def _device_for(gpu_layers: float, name: str, file: ModelFile) -> str:
    if gpu_layers == 0:
        return "cpu"
    if gpu_layers < (layers := layer_count(file)):
        raise UnsupportedError(
            f"-ngl {gpu_layers:.0f} would split the model's {layers} layers between the GPU and the CPU, which ggjit "
            f"cannot do; give -ngl 0 or -ngl {layers}"
        )
    if name != "auto":
        return name
    if (gpu := best_gpu("discrete", "integrated")) is None:  # scripts for llama.cpp pass -ngl 99 on any machine
        warnings.warn("-ngl asks for a GPU, but `ggjit devices` finds none, so the CPU is used", stacklevel=1)
    return gpu or "cpu"

"""Reads a LoRA adapter as the peft library saves it. Its matrices still have the checkpoint's names and layout."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ggjit.errors import FormatError, UnsupportedError, quoted
from ggjit.gguf.files import unreadable
from ggjit.gguf.reader import mapped_tensor
from ggjit.ops import Tensor
from ggjit.text.json_files import read_json
from ggjit.weights.checkpoint import PEFT_CONFIG, PEFT_WEIGHTS, check_peft_listing
from ggjit.weights.lora import finite_values, is_finite
from ggjit.weights.mapping import Settings
from ggjit.weights.safetensors import FLOAT_BYTES, read_safetensors

PATTERN_SECONDS = 1.0  # to match one of alpha_pattern's expressions
# Settings for what is more than a sum of B(Ax). Any other use_* or *_config is refused too, unless it only trains.
_REFUSED = ("modules_to_save", "lora_bias", "alora_invocation_tokens", "layer_replication", "trainable_token_indices")
_TRAINING = ("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config")
_KNOWN = (*_TRAINING, "use_rslora", "runtime_config", "megatron_config")
_HALF = re.compile(r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<half>[AB])(\.default)?(\.weight)?")


@dataclass(frozen=True)
class PeftAdapter:
    path: Path
    source: str  # these three are as in `Adapter`
    name: str
    scale: float
    config: Settings
    halves: Mapping[str, tuple[NDArray[Any], NDArray[Any]]]  # each module's A and B
    tables: frozenset[str]  # the modules that are embeddings
    copies: Mapping[str, Tensor]  # of the model's own weights, which peft saves if it adapts the token table

    def gain(self, target: str, rank: int) -> float:
        """`target` is the name of a module, or of a parameter that target_parameters lists."""
        import regex  # unlike `re`, it can give up

        alpha = self.config.get("lora_alpha", 8)
        for pattern, own in self.config.section("alpha_pattern").values.items():
            try:
                found = regex.match(rf"(.*\.)?({pattern})$", target, timeout=PATTERN_SECONDS)
            except (regex.error, TimeoutError, RecursionError):
                raise self.config.invalid("a key of alpha_pattern", pattern, "a simple regular expression") from None
            if found:
                alpha = own
                break
        if not is_finite(alpha):
            raise self.config.invalid("lora_alpha or alpha_pattern", alpha, "a finite number")
        return float(alpha / (math.sqrt(rank) if self.config.flag("use_rslora") else rank))


def read_peft(folder: Path, source: str, name: str, scale: float) -> PeftAdapter:
    try:
        check_peft_listing(os.listdir(folder), quoted(folder))
    except PermissionError as error:
        raise unreadable(folder, error) from error
    config, path = _config(folder / PEFT_CONFIG), folder / PEFT_WEIGHTS
    found: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    tables, copies = set(), {}
    for key, stored in read_safetensors(folder, PEFT_WEIGHTS).items():
        own = key.removeprefix("base_model.model.")
        half, is_matrix = _HALF.fullmatch(own), len(stored.info.shape) == 2 and stored.info.type in FLOAT_BYTES
        if not (is_matrix and all(stored.info.shape) and own.endswith(("_A", "_B", ".default", ".weight"))):
            raise UnsupportedError(f"{quoted(path)} has the tensor {quoted(key)}, which is no LoRA matrix")
        if not half:
            copies[own.removesuffix(".weight").removesuffix(".base_layer")] = mapped_tensor(stored.data, stored.info)
            continue
        found[half["module"]][half["half"]] = finite_values(mapped_tensor(stored.data, stored.info), key, path)
        tables.update([half["module"]] if half["table"] else [])
    if not found:
        raise FormatError(f"the adapter {quoted(path)} has no lora_A and lora_B tensors")
    if lone := next((module for module, halves in found.items() if len(halves) < 2), None):
        raise FormatError(f"the adapter {quoted(path)} has half a pair for {quoted(lone)}")
    halves = {module: (each["A"], each["B"]) for module, each in found.items()}
    return PeftAdapter(folder, source, name, scale, config, halves, frozenset(tables), copies)


def _config(path: Path) -> Settings:
    config = Settings(read_json(path), quoted(path))
    config.choice("peft_type", "LORA")
    # With the others, such as PiSSA, peft changes the model's own weights whenever it loads the adapter.
    config.choice("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    for key, value in config.values.items():
        if value and key not in _KNOWN and (key in _REFUSED or key.startswith("use_") or key.endswith("_config")):
            raise UnsupportedError(
                f"{config.origin} sets {key:.80} to {value!r:.80}, which ggjit does not apply; "
                "merge the adapter into its model with peft, and load that"
            )
    return config

"""Turns a GGUF file from Ollama's converter into llama.cpp's layout as it is opened. No weights are copied.

A name that only Ollama uses is translated in any file. A default is filled in only where the file has a mark of
Ollama's converter, since a missing key means something else in a file of llama.cpp's.
"""

import base64
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ggjit.errors import FormatError
from ggjit.gguf import LazyTensors
from ggjit.ops import Tensor
from ggjit.text.tokenizers.vocabulary import PREFIX
from ggjit.weights.mapping import LONGROPE, TABLE, Settings

TEMPLATE = "tokenizer.chat_template"
TEMPLATE_ELSEWHERE = "tokenizer.missing_chat_template"  # says where a chat model's template is, if not in the file
NOT_JINJA = "Ollama keeps it as a Go template or in its own code"

_OTHER_MODELS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")  # vision, audio and prediction, in the same file
_OTHER_KEYS = ("vision.", "audio.", "mm.", "image_token_", "spatial_merge_size", "max_position_embeddings")
_TOKENIZER_MARKS = ("add_padding_token", "add_unknown_token")
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
    "normalize_embeddings": "pooling_normalize",
}
# Gemma has no system turn: its text opens the first user's turn.
_GEMMA_TEMPLATE = """\
{{ bos_token }}
{%- set first = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' %}
{%- for message in messages[1 if first else 0:] %}
    {{- '<start_of_turn>' ~ ('model' if message.role == 'assistant' else 'user') ~ '\\n' }}
    {{- (first if loop.first else '') ~ message.content | trim ~ '<end_of_turn>\\n' }}
{%- endfor %}
{{- '<start_of_turn>model\\n' if add_generation_prompt else '' }}"""


@dataclass
class _File:
    architecture: str
    own: dict[str, Any]  # the architecture's keys, less its prefix
    rest: dict[str, Any]
    tensors: dict[str, Callable[[], Tensor]]

    @property
    def settings(self) -> Settings:
        return Settings(self.own, f"the model's {self.architecture}.* metadata")

    def rows(self, ending: str) -> int | None:
        """Of the first matrix whose name ends so."""
        shape = next((load().shape for name, load in self.tensors.items() if name.endswith(ending)), ())
        return int(shape[-2]) if len(shape) > 1 else None

    def fill(self, defaults: Mapping[str, Any]) -> None:
        self.own = {key: value for key, value in defaults.items() if value is not None} | self.own


def _llama(file: _File) -> None:
    if head := file.own.get("attention.head_dim"):  # it writes the width over the heads, whatever their size
        file.own["rope.dimension_count"] = head
    tokens = file.rest.get(PREFIX + "tokens")
    if file.rest.get(PREFIX + "pre") == "default" and isinstance(tokens, list) and "<|eot_id|>" in tokens:
        file.rest[PREFIX + "pre"] = "llama-bpe"


def _gemma(file: _File) -> None:
    if file.rest.get(PREFIX + "model") == "llama":
        file.rest.setdefault(PREFIX + "add_space_prefix", False)
    if isinstance(tokens := file.rest.get(PREFIX + "tokens"), list):
        file.rest[PREFIX + "tokens"] = tokens[: file.rows(TABLE)]  # an image's token may have no row
        if "<start_of_turn>" in tokens and not file.own.get("pooling_type"):
            file.rest.setdefault(TEMPLATE, _GEMMA_TEMPLATE)


def _gemma3(file: _File) -> None:
    _gemma(file)
    file.fill({"attention.layer_norm_rms_epsilon": 1e-6})
    depth, context = file.settings.count("block_count"), file.settings.count("context_length")
    if file.own.get("pooling_type") or "dense_2.weight" in file.tensors:
        file.architecture = "gemma-embedding"
    elif file.own.get("rope.scaling.type") == "yarn":
        file.fill({"rope.scaling.yarn_attn_factor": 1.0, "rope.scaling.yarn_beta_fast": 64.0})
    elif depth in (34, 48, 62) or context >= 131_072:  # the 4B, 12B and 27B, whose scaling the converter drops
        file.fill({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})
    elif depth in (18, 26) and file.own.get("final_logit_softcapping") == 30:  # Gemma 2's, once written by default
        del file.own["final_logit_softcapping"]


def _gemma4(file: _File) -> None:
    if file.rest.get(PREFIX + "pre") == "gemma4":
        file.rest[PREFIX + "model"] = "gemma4"


def _gpt_oss(file: _File) -> None:
    def every_other_row(load: Callable[[], Tensor], first: int) -> Tensor:
        return load()[:, first::2]

    for name in [name for name in file.tensors if ".ffn_gate_up_exps." in name]:
        both = file.tensors.pop(name)
        for first, part in enumerate(("gate", "up")):
            file.tensors[name.replace("gate_up", part)] = partial(every_other_row, both, first)
    file.fill({"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 4096})


def _mrope(file: _File, sections: Sequence[int] = (24, 20, 20)) -> None:
    file.fill({"rope.dimension_sections": file.own.get("rope.mrope_section") or list(sections)})


def _qwen35(file: _File) -> None:
    _delta_net(file)
    _mrope(file, (11, 11, 10))


def _delta_net(file: _File) -> None:
    heads = file.own.get("attention.head_count_kv")
    if isinstance(heads, list) and 0 in heads and len(counts := set(heads) - {0}) == 1:
        file.fill({"attention.recurrent_layers": [not each for each in heads]})
        file.own["attention.head_count_kv"] = counts.pop()
    if any(name.endswith(".ssm_ba.weight") for name in file.tensors):  # the converter has called it Qwen 3.5
        file.architecture = "qwen3next"


def _glm4moelite(file: _File) -> None:
    """Its plain lengths are a head's, which llama.cpp keeps under the keys that end in _mla."""
    settings = file.settings
    rank, rotated = settings.count("attention.kv_lora_rank"), settings.count("rope.dimension_count")
    file.own |= {f"attention.{x}_length_mla": settings.count(f"attention.{x}_length") for x in ("key", "value")}
    file.own |= {"attention.key_length": rank + rotated, "attention.value_length": rank, "attention.head_count_kv": 1}


def _mistral3(file: _File) -> None:
    settings, keys = file.settings, ("rope.scaling.mscale", "rope.scaling.mscale_all_dim")
    if all(scales := [settings.optional_number(key) for key in keys]):
        step = 0.1 * math.log(max(settings.optional_number("rope.scaling.factor"), 1))
        file.fill({"rope.scaling.yarn_attn_factor": (1 + step * scales[0]) / (1 + step * scales[1])})
    file.own = {key: value for key, value in file.own.items() if key not in keys}


def _olmo(file: _File) -> None:
    """Its key holds YaRN's whole gain, where llama.cpp's multiplies that."""
    if file.own.get("rope.scaling.type") == "yarn":
        file.fill({"rope.scaling.yarn_attn_factor": file.own.pop("rope.scaling.attn_factor", None)})


def _lfm2(file: _File) -> None:
    if rows := file.rows(".ffn_gate.weight"):  # it has written the size before the config's rounding
        file.own["feed_forward_length"] = rows


def _nemotron_h(file: _File) -> None:
    file.architecture = "nemotron_h_moe" if file.own.get("expert_count") else "nemotron_h"
    file.fill({"moe_latent_size": file.rows(".ffn_latent_down.weight")})


def _bert(file: _File) -> None:
    if PREFIX + "cls_token_id" in file.rest:
        file.rest.setdefault(PREFIX + "bos_token_id", file.rest[PREFIX + "cls_token_id"])


@dataclass(frozen=True)
class _Layout:
    mend: Callable[[_File], None] = lambda _: None  # for a marked file
    pre: str = ""  # the pre-tokenizer that Ollama's engine uses where a marked file says "default"
    names: Mapping[str, str] = field(default_factory=dict)  # of tensors: a pattern for whole parts, and llama.cpp's
    architecture: str = ""  # llama.cpp's name, if it differs


_GEMMA4_NAMES = {
    "attn_post_norm": "post_attention_norm",
    "ffn_pre_norm": "ffn_norm",
    "ffn_pre_norm_2": "pre_ffw_norm_2",
    r"ffn_post_norm(_[12]|)": r"post_ffw_norm\1",
    r"ffn_gate_inp\.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar$": "layer_output_scale.weight",
}
_DENSE_NAMES = {r"^dense\.0": "dense_2", r"^dense\.1": "dense_3", "^norm": "output_norm"}
_GPT_OSS_NAMES = {"attn_out": "attn_output", "attn_sinks$": "attn_sinks.weight", "ffn_norm": "post_attention_norm"}
_BIASES = {"(ssm_dt|exp_probs_b)$": r"\1.bias"}
_LFM2 = _Layout(_lfm2, "lfm2", _BIASES | {"^output_norm": "token_embd_norm", "attn_out": "attn_output"})
_NEMOTRON = _Layout(
    _nemotron_h, "pixtral", _BIASES | {"ffn_latent_in": "ffn_latent_down", "ffn_latent_out": "ffn_latent_up"}
)
_LAYOUTS = {
    "llama": _Layout(_llama),
    "llama4": _Layout(_llama, "llama4"),
    **dict.fromkeys(("gemma", "gemma2", "gemma-embedding"), _Layout(_gemma)),
    "gemma3": _Layout(_gemma3, names=_DENSE_NAMES),
    "gemma4": _Layout(_gemma4, names=_GEMMA4_NAMES),
    "gptoss": _Layout(_gpt_oss, "gpt-4o", _GPT_OSS_NAMES, "gpt-oss"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), _Layout(pre="qwen2")),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), _Layout(_mrope, "qwen2")),
    "qwen25vl": _Layout(pre="qwen2", architecture="qwen2vl"),
    "qwen3next": _Layout(_delta_net, "qwen2", _BIASES),
    **dict.fromkeys(("qwen35", "qwen35moe"), _Layout(_qwen35, "qwen35", _BIASES)),
    "glm4moelite": _Layout(_glm4moelite, "glm4", _BIASES, "deepseek2"),
    "mistral3": _Layout(_mistral3, "tekken"),
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), _NEMOTRON),
    **dict.fromkeys(("olmo2", "olmo3"), _Layout(_olmo, "dbrx", architecture="olmo2")),
    **dict.fromkeys(("bert", "nomic-bert", "nomic-bert-moe"), _Layout(_bert)),
}


def from_ollama(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], LazyTensors]:
    """The language model of a file, in llama.cpp's layout. Any other file keeps its meaning."""
    name = str(metadata.get("general.architecture"))
    layout, prefix = _LAYOUTS.get(name, _Layout()), f"{name}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    rest = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
    loaders = {key: partial(tensors.__getitem__, key) for key in tensors if not key.startswith(_OTHER_MODELS)}
    file = _File(layout.architecture or name, own, rest, dict(loaders))
    _rename(file, layout.names)
    if list(file.tensors) != list(tensors) or _is_marked(name, own, rest):
        _mend(file)
        layout.mend(file)
        if layout.pre and rest.get(PREFIX + "model") == "gpt2" and rest.get(PREFIX + "pre") in (None, "", "default"):
            rest[PREFIX + "pre"] = layout.pre
        if TEMPLATE not in rest:
            rest[TEMPLATE_ELSEWHERE] = NOT_JINJA
    own = {f"{file.architecture}.{key}": value for key, value in file.own.items()}
    return rest | own | {"general.architecture": file.architecture}, LazyTensors(file.tensors)


def _rename(file: _File, names: Mapping[str, str]) -> None:
    """A tensor keeps its name if the new one is taken, and is then refused as unused."""
    for pattern, ours in names.items():
        for name in list(file.tensors):
            if (new := re.sub(rf"\b(?:{pattern})(?=\.|$)", ours, name)) not in file.tensors:
                file.tensors[new] = file.tensors.pop(name)


def _is_marked(architecture: str, own: Mapping[str, Any], rest: Mapping[str, Any]) -> bool:
    # llama.cpp's converter and ours always name the model. Ollama's never does, and always writes these.
    always = ("general.quantization_version", PREFIX + "pre", PREFIX + "scores")
    heads = own.get("attention.head_count_kv")
    return (
        architecture in ("gptoss", "glm4moelite", "qwen25vl", "olmo3", "nemotron_h_omni")
        or ("general.name" not in rest and all(key in rest for key in always))
        or any(PREFIX + key in rest for key in _TOKENIZER_MARKS)
        or any(key in _KEYS or key.startswith((*_OTHER_KEYS, "rope.scaling.mscale")) for key in own)
        or (architecture == "gemma3" and "attention.layer_norm_rms_epsilon" not in own)
        or (architecture.startswith(("qwen35", "qwen3next")) and isinstance(heads, list) and 0 in heads)
    )


def _mend(file: _File) -> None:
    """What holds for every architecture."""
    own = file.own
    for theirs, ours in _KEYS.items():
        if theirs in own and own.setdefault(ours, own[theirs]) == own[theirs]:
            del own[theirs]
    # A setting that the config lacked is written as Go's zero value.
    unscaled = own.get("rope.scaling.type") in ("", "default")
    for key, value in list(own.items()):
        absent = (key.startswith("rope.") and type(value) is not bool and value == 0) or key.startswith(_OTHER_KEYS)
        if absent or (unscaled and key in ("rope.scaling.type", "rope.scaling.factor")):
            del own[key]
    for name in LONGROPE:
        if name in file.tensors and not file.tensors[name]().size:
            del file.tensors[name]
    file.fill({"expert_feed_forward_length": file.rows(".ffn_up_exps.weight")})
    charsmap = file.rest.get(key := PREFIX + "precompiled_charsmap")
    if isinstance(charsmap, list) and all(isinstance(each, str) for each in charsmap):
        try:
            file.rest[key] = list(base64.b64decode("".join(charsmap), validate=True))
        except ValueError:
            raise FormatError(f"{key} is text, but not base64") from None

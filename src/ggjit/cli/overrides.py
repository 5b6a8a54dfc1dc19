"""llama.cpp's flags that change a model's metadata as it loads."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from typer import BadParameter

from ggjit.cli.options import option
from ggjit.cli.text_input import read_text
from ggjit.errors import quoted
from ggjit.weights.overrides import ARCHITECTURE

_TYPES: dict[str, Any] = {"int": int, "float": float, "bool": {"true": True, "false": False}.__getitem__, "str": str}


@dataclass(frozen=True)
class OverrideOptions:
    chat_template: Annotated[str | None, option("--chat-template JINJA", "In place of the model's own.")] = None
    chat_template_file: Annotated[str | None, option("--chat-template-file FILE", "A file with the template.")] = None
    override_kv: Annotated[
        list[str] | None, option("--override-kv KEY=TYPE:VALUE", "Set metadata: int, float, bool or str. Repeatable.")
    ] = None
    rope_freq_base: Annotated[float | None, option("--rope-freq-base X", "RoPE's base frequency.")] = None
    rope_scaling: Annotated[str | None, option("--rope-scaling KIND", "none, linear or yarn.")] = None
    rope_scale: Annotated[float | None, option("--rope-scale X", "Stretch the context by this factor.")] = None
    yarn_orig_ctx: Annotated[int | None, option("--yarn-orig-ctx N", "The context that YaRN stretches.")] = None

    def overrides(self) -> dict[str, Any]:
        """For `load`. As in llama.cpp, a RoPE flag of 0 leaves the model's own value."""
        if self.chat_template is not None and self.chat_template_file is not None:
            raise BadParameter("give --chat-template or --chat-template-file, not both")
        if self.rope_scaling not in (None, "none", "linear", "yarn"):
            raise BadParameter(f"--rope-scaling takes none, linear or yarn, not {quoted(self.rope_scaling)}")
        rope = {
            "freq_base": self.rope_freq_base,
            "scaling.type": self.rope_scaling,
            "scaling.factor": self.rope_scale,
            "scaling.original_context_length": self.yarn_orig_ctx,
        }
        entries = [entry for each in self.override_kv or () for entry in re.split(r",\s*(?=[\w{}-]+\.[\w.]+=)", each)]
        keys = dict(map(_parsed, entries)) | {f"{ARCHITECTURE}.rope.{key}": x for key, x in rope.items() if x}
        template = self.chat_template
        if self.chat_template_file is not None:  # blank lines that an editor left after the last tag would end a prompt
            template = re.sub(r"(?<=%})\s+\Z", "", read_text(self.chat_template_file))
        return {"chat_template": template, "kv_overrides": keys}


def _parsed(entry: str) -> tuple[str, Any]:
    key, _, rest = entry.partition("=")
    try:
        kind, text = rest.split(":", 1)
        return key, _TYPES[kind](text)
    except (KeyError, ValueError):
        example = "such as tokenizer.ggml.add_bos_token=bool:false; the types are int, float, bool and str"
        raise BadParameter(f"--override-kv takes KEY=TYPE:VALUE, not {quoted(entry)}, {example}") from None

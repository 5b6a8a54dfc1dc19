"""Finds a model by its name among those that Ollama has pulled or created. It only reads that folder."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggjit.errors import FormatError, NotFoundError, UnsupportedError, quoted
from ggjit.gguf.files import map_file
from ggjit.text.json_files import SETTINGS, read_json
from ggjit.text.tokenizers.vocabulary import PREFIX, TokenType
from ggjit.weights import generation_config
from ggjit.weights.mapping import Settings
from ggjit.weights.ollama_layout import NOT_JINJA, TEMPLATE, TEMPLATE_ELSEWHERE

SERVICE_FOLDERS = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
MESSAGES = "tokenizer.chat_messages"  # JSON: those that open every chat
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_HOSTS = {"ollama.com": _HOST, "huggingface.co": "hf.co"}  # other names for one place
_NAME = re.compile(r"(?:(?:(?:https?://)?(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_LAYER = "application/vnd.ollama.image."
_SHOWN = 40  # names
# Each parameter that bears on which token is chosen, with its name under general.sampling. The rest set lengths, the
# seed and the use of hardware, which are the caller's to choose.
_PARAMETERS = {
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    "presence_penalty": "penalty_present",
    "frequency_penalty": "penalty_freq",
} | {name: name for name in ("top_k", "top_p", "min_p", "typical_p", "mirostat", "mirostat_tau", "mirostat_eta")}


@dataclass(frozen=True)
class StoredModel:
    """The files that a manifest lists, by their kind: "model", "adapter", "params", "system" and so on."""

    layers: Mapping[str, list[Path]]

    @property
    def path(self) -> Path:
        return self.layers["model"][-1]

    @property
    def adapters(self) -> list[Path]:
        return self.layers.get("adapter", [])

    def metadata(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """The model file's metadata, with what the Modelfile added."""
        metadata = {**own, **self._sampling(own)}
        messages = [{"role": "system", "content": text} for text in [self._text("system")] if text]
        for path in self.layers.get("messages", [])[-1:]:
            for each in read_json(path, kind=list):
                if not isinstance(each, dict) or not all(isinstance(each.get(key), str) for key in ("role", "content")):
                    raise FormatError(f"{quoted(path)} has the message {each!r:.80}, which needs a role and content")
                messages.append({"role": each["role"], "content": each["content"]})
        if messages:
            metadata[MESSAGES] = json.dumps(messages)
        # A base model's template only passes the prompt on.
        if TEMPLATE not in own and "".join(self._text("template").split()) not in ("", "{{.Prompt}}"):
            metadata[TEMPLATE_ELSEWHERE] = NOT_JINJA
        return metadata

    def _sampling(self, own: Mapping[str, Any]) -> dict[str, Any]:
        if "params" not in self.layers:
            return {}
        given = Settings(read_json(self.layers["params"][-1]), quoted(self.layers["params"][-1]))
        sampling = {ours: given.get(key) for key, ours in _PARAMETERS.items() if given.get(key) is not None}
        for key in _PARAMETERS:
            if type(given.get(key, 0)) not in (int, float):
                raise given.invalid(key, given.get(key), "a number")
        # A control token has no text in a reply, so one that is a stop must end it as a token.
        stops, ends = given.texts("stop", 1 << 10), list(own.get(PREFIX + "eos_token_ids", ()))
        pairs = zip(own.get(PREFIX + "tokens", ()), own.get(PREFIX + "token_type", ()), strict=False)
        controls = {text: token for token, (text, kind) in enumerate(pairs) if kind == TokenType.CONTROL}
        ends += [controls[text] for text in stops if text in controls]
        if texts := [text for text in stops if text not in controls]:
            sampling["stop_strings"] = texts
        metadata = {generation_config.PREFIX + key: value for key, value in sampling.items()}
        return metadata | ({PREFIX + "eos_token_ids": ends} if ends else {})

    def _text(self, kind: str) -> str:
        if kind not in self.layers or not (path := self.layers[kind][-1]).stat().st_size:
            return ""
        with map_file(path) as data:
            if len(data) > SETTINGS.size:
                raise FormatError(f"{quoted(path)} has {len(data):,} bytes of text, and the limit is {SETTINGS.size:,}")
            return data[:].decode("utf-8-sig", "replace")


def find_model(name: str) -> StoredModel | None:
    """As in Ollama, a name is [[host/]namespace/]model[:tag], in any case."""
    if not (parts := _NAME.fullmatch(name)):
        return None
    wanted = _key(parts[1] or _HOST, parts[2] or _NAMESPACE, parts[3], parts[4] or _TAG)
    return next((_read_manifest(path) for path in _manifests() if _key(*path.parts[-4:]) == wanted), None)


def stored_names() -> list[str]:
    return sorted({_short_name(*path.parts[-4:]) for path in _manifests()})


def store_contents() -> str:
    """The end of a message about a model that was not found; empty for a user who has no store."""
    if not (names := stored_names()):
        shut = [each for each in _folders() if os.path.isdir(each) and not os.access(each, os.R_OK | os.X_OK)]
        return f"; Ollama's store {quoted(shut[0])} cannot be read by this user" if shut else ""
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return f"; Ollama's store has {', '.join(map(quoted, names[:_SHOWN]))}{more}"


def _folders() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(os.path.expanduser(each)) for each in (chosen, "~/.ollama/models", *SERVICE_FOLDERS) if each]


def _manifests() -> list[Path]:
    folders = [folder / "manifests" for folder in _folders() if os.path.isdir(folder / "manifests")]
    paths = (path for folder in folders for path in sorted(folder.glob("*/*/*/*")))
    return [path for path in paths if not path.name.startswith(".") and os.path.isfile(path)]


def _key(host: str, *rest: str) -> tuple[str, ...]:
    return (_HOSTS.get(host.lower(), host.lower()), *map(str.lower, rest))


def _short_name(host: str, namespace: str, model: str, tag: str) -> str:
    return f"{host}/{namespace}/{model}:{tag}".removeprefix(f"{_HOST}/").removeprefix(f"{_NAMESPACE}/")


def _read_manifest(path: Path) -> StoredModel:
    manifest, layers = Settings(read_json(path), quoted(path)), dict[str, list[Path]]()
    name = quoted(_short_name(*path.parts[-4:]))
    if not isinstance(listed := manifest.get("layers", []), list):
        raise manifest.invalid("layers", listed, "a list")
    for layer in listed:
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)} if re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest):
                kind, blob = kind.removeprefix(_LAYER), path.parents[4] / "blobs" / digest.replace(":", "-")
                layers.setdefault(kind, []).append(blob)
            case _:
                raise manifest.invalid("a layer", layer or repr(layer), "a mediaType with a sha256 digest")
    if "model" not in layers:
        why = "is stored as separate tensors, for MLX" if "tensor" in layers else "has no weights on this machine"
        raise UnsupportedError(f"Ollama's model {name} {why}; ggjit reads those that are GGUF files")
    for kind in ("model", "adapter", "params", "system", "messages", "template"):
        if missing := [blob for blob in layers.get(kind, []) if not os.path.exists(blob)]:
            raise NotFoundError(f"Ollama's model {name} lacks its {kind}, {quoted(missing[0])}; pull it again")
    return StoredModel(layers)

"""Chooses the files of a folder or repository that make up the model. GGUF files are chosen as in llama.cpp."""

import re
from collections.abc import Collection

from ggjit.errors import NotFoundError, quoted
from ggjit.gguf.reader import shard_names
from ggjit.text.tokenizers.checkpoint import MAX_TEMPLATES
from ggjit.weights import checkpoint, safetensors
from ggjit.weights.sentence_modules import module_files, transformer_prefix

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json")
_SETTINGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    *VOCABULARIES,
)
_TEMPLATE_FILE = re.compile(r"additional_chat_templates/[^/.][^/]*\.jinja")

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_GGUF_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_TYPE_WORD = re.compile(r"[-.]?([it]?q\d|b?fp?(16|32)|(mx|nv)fp4)", re.IGNORECASE)
# Importance matrices and draft models. Lower case only: "Qwen-MTP-Q4_0.gguf" is a whole model that has MTP layers.
_SIDE_WORD = re.compile(r"imatrix|mtp-|dflash-|eagle3-|dspark-")
# Those again where the name leaves no doubt, projectors, and the "._" files that macOS leaves on foreign disks.
_SIDE_FILE = re.compile(rf"^({_SIDE_WORD.pattern}|\._)|(?i:mmproj|imatrix\.gguf$)")


def has_checkpoint(names: Collection[str]) -> bool:
    has_weights = safetensors.WEIGHTS in names or safetensors.INDEX in names
    return (checkpoint.CONFIG in names and has_weights) or bool(transformer_prefix(names))


def settings_files(names: Collection[str]) -> list[str]:
    """What a checkpoint needs beside its config and weights."""
    templates = sorted(filter(_TEMPLATE_FILE.fullmatch, names))[: MAX_TEMPLATES + 1]  # reading refuses so many
    unread = "tekken.json" if "tokenizer.json" in names else None  # Mistral's have both, and each is large
    return [*(name for name in _SETTINGS if name in names and name != unread), *templates, *module_files(names)]


def gguf_models(names: Collection[str]) -> list[str]:
    """The first shard of each model, sorted. Names that look like side files count only if there are no others."""
    firsts = sorted({shard_names(name)[0] for name in names if _GGUF_SUFFIX.search(name)})
    models = [name for name in firsts if not _SIDE_FILE.search(_base(name))]
    return [name for name in models if not _SIDE_WORD.search(_base(name))] or models


def choose_gguf(names: Collection[str], repo: str, tag: str | None) -> list[str]:
    """The shards of the model that `tag` picks: the first that has it, or with no tag Q4_K_M, Q8_0 or the first."""
    models = gguf_models(names)
    if tag is None:
        chosen = next(filter(None, [*(_tagged(models, default) for default in _DEFAULT_TAGS), *models]), None)
    elif _GGUF_SUFFIX.search(tag):
        chosen = (
            tag if tag in names else min((name for name in names if _base(name).lower() == tag.lower()), default=None)
        )
    else:
        chosen = _tagged(models, tag)
    if chosen:
        return shard_names(chosen)
    if not models:
        raise NotFoundError(
            f"{repo} has no GGUF files of a model for the tag {tag!r} to choose from; leave the tag out"
        )
    raise NotFoundError(f"{repo} has no file for the tag {tag!r}; it has {listed(models)}")


def tags_for(name: str) -> list[str]:
    """Tags that may pick a GGUF file, the plainest first: the ends of its name from its type on, and then all of it."""
    words = re.split("(?=[-.])", _GGUF_SUFFIX.sub("", _base(name)))
    types = [at for at, word in enumerate(words) if _TYPE_WORD.match(word)]
    ends = ["".join(words[at:]).lstrip("-.") for last in types[-1:] for at in range(last, -1, -1)]
    return [*ends, _base(name), name]


def listed(names: list[str]) -> str:
    return ", ".join(map(quoted, names[:40])) + (", ..." if len(names) > 40 else "")


def _tagged(models: list[str], tag: str) -> str | None:
    """The first that has `tag` as a whole word, so that "F16" is not "BF16", and "Q4_0" is not "Q4_0_4_8".

    Failing that, "m_fp16.gguf" and "F16/m.gguf" have "F16" too. A file that only adds words to another's name, as
    "m-I-Mini" does to "m-Mini", is left to a longer tag.
    """
    word = re.escape(tag.lower())
    loose = re.sub(r"^fp?(16|32)$", r"fp?\1", word)
    matches = [name for name in models if re.search(rf"(^|[-./]){word}[-.]", name.lower())]
    matches = matches or [name for name in models if re.search(rf"(^|[-./_]){loose}[-./]", name.lower())]
    words = {name: frozenset(re.split("[-.]", _GGUF_SUFFIX.sub("", _base(name)).lower())) for name in matches}
    return next((name for name in matches if not any(other < words[name] for other in words.values())), None)


def _base(name: str) -> str:
    return name.rpartition("/")[2]

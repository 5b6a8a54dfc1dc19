"""Tokenizes a text for an embedding model: adds its prompt and special tokens, lowers its case and truncates it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from ggjit.errors import ArgumentError, ContextError
from ggjit.text import Tokenizer
from ggjit.weights.mapping import Settings

MAX_PROMPTS = 1 << 12


@dataclass(frozen=True)
class EmbeddingInput:
    prompts: Mapping[str, str]
    default_prompt: str
    include_prompt: bool  # in pooling
    lower: bool
    max_seq_length: int | None
    cuts_start: bool
    chat: bool  # a text is a user's message in the chat template, and its prompt the system's
    generation_prompt: bool
    encoder: bool  # it follows no instructions, and some were trained on texts such as "title[SEP]abstract"

    @staticmethod
    def read(settings: Settings) -> EmbeddingInput:
        names, prompts = (settings.texts(f"embed.{key}", MAX_PROMPTS) for key in ("prompt_names", "prompts"))
        if len(names) != len(prompts):
            raise settings.invalid("embed.prompts", prompts, f"a text for each of {len(names)} names")
        return EmbeddingInput(
            dict(zip(names, prompts, strict=True)),
            "".join(settings.texts("embed.default_prompt", 1)),
            settings.flag("embed.include_prompt", True),
            settings.flag("embed.do_lower_case"),
            settings.count("embed.max_seq_length", 0, least=0) or None,
            settings.choice("embed.truncation_side", "right", "left") == "left",
            settings.flag("embed.chat"),
            settings.flag("embed.add_generation_prompt"),
            settings.values.get("attention.causal") is False,
        )

    def prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None:
            if name is not None or not isinstance(prompt, str):
                raise ArgumentError("prompt must be a str, and cannot be given together with prompt_name")
            return prompt
        if name is not None and name not in list(self.prompts):
            known = ", ".join(f"{each!r:.40}" for each in list(self.prompts)[:20]) or "none"
            raise ArgumentError(f"this model has no prompt named {name!r:.40}; it has {known}")
        return self.default_prompt if name is None else self.prompts[name]

    def length(self, context: int) -> int:
        return min(context, self.max_seq_length or context)

    def check_length(self, tokens: int, context: int, subject: str) -> None:
        if tokens > (length := self.length(context)):
            limit = "the context holds" if length == context else "the model's max_seq_length is"
            raise ContextError(f"{subject} has {tokens} tokens, but {limit} {length}; split it, or set truncate")

    def encode(self, tokenizer: Tokenizer, prompt: str, text: str) -> list[int]:
        """The names of control tokens are read as such in a prompt, and else only in an encoder's text.

        Users of Qwen3-Embedding's first files, which add no end token, end each text with its name.
        """
        if tokenizer.eos is not None and not self.chat:
            end = tokenizer.piece(tokenizer.eos).decode(errors="replace")
            if end and text.endswith(end) and not tokenizer.after:
                return [*self._encode(tokenizer, prompt, text.removesuffix(end)), tokenizer.eos]
        return self._encode(tokenizer, prompt, text)

    def _encode(self, tokenizer: Tokenizer, prompt: str, text: str) -> list[int]:
        if self.chat:
            system = [{"role": "system", "content": self.cased(prompt)}] if prompt else []
            user = {"role": "user", "content": self.cased(text)}
            return tokenizer.encode_chat([*system, user], self.generation_prompt)
        if not prompt or not _names_control_tokens(tokenizer, prompt):
            ids = tokenizer.encode(self.cased(prompt + text), False, self.encoder)
        elif _names_control_tokens(tokenizer, text := self.cased(text)):
            ids = tokenizer.encode(prompt, False, True) + tokenizer.encode(text, False)
        else:
            ids = tokenizer.encode(prompt + text, False, True)
        return tokenizer.before + ids + tokenizer.after  # even if the text names them too, as in sentence-transformers

    def frame(self, tokenizer: Tokenizer, prompt: str) -> tuple[list[int], list[int]]:
        """The special tokens that open and close every text. Truncation keeps them."""
        if self.chat:
            return [], shared_ending(*(self.encode(tokenizer, prompt, text) for text in ("1", "a b")))
        return tokenizer.before, tokenizer.after

    def unpooled(self, tokenizer: Tokenizer, prompt: str) -> int:
        """How many first tokens pooling leaves out: those of the prompt alone, less a special token that ends them."""
        if self.include_prompt or self.chat or not prompt:
            return 0
        ids = self.encode(tokenizer, prompt, "")
        return len(ids) - (bool(ids) and not tokenizer.piece(ids[-1], special=False))

    def cut(self, ids: list[int], length: int, opening: list[int], closing: list[int]) -> list[int]:
        start = len(opening) if ids[: len(opening)] == opening else 0
        end = len(closing) if ids[len(ids) - len(closing) :] == closing else 0
        if start + end >= length:
            raise ArgumentError(f"{length} tokens leave no room for a text beside the {start + end} that frame it")
        kept = start if self.cuts_start else length - end
        return ids[:kept] + ids[len(ids) - (length - kept) :]

    def cased(self, text: str) -> str:
        """The tokenizers package lowers each character alone, so no sigma is a final one."""
        return (
            text.replace("\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER SIGMA}").lower()
            if self.lower
            else text
        )


def shared_ending(one: list[int], other: list[int]) -> list[int]:
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(one[::-1], other[::-1], strict=False))
    return [token for token, _ in shared][::-1]


def _names_control_tokens(tokenizer: Tokenizer, text: str) -> bool:
    return tokenizer.encode(text, False, True) != tokenizer.encode(text, False)

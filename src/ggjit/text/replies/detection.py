"""Detects a model's tool-call syntax from its chat template, or else from its special tokens."""

from collections.abc import Container

from ggjit.text.replies import deepseek, mistral
from ggjit.text.replies.family import Family
from ggjit.text.replies.harmony import CHANNEL, HARMONY, MESSAGE
from ggjit.text.replies.llama import LLAMA
from ggjit.text.replies.qwen import QWEN, QWEN_CODER

_CALLS = deepseek.marker("tool calls begin")

# The first family whose markers are all present wins. Fine-tunes keep their base's tokens, so templates come first.
_MARKERS = (
    (HARMONY, (CHANNEL, MESSAGE)),
    (deepseek.V3_2, (deepseek.DSML, "function_calls>")),
    (deepseek.V4, (deepseek.DSML,)),
    (deepseek.V3, (_CALLS, "```json")),
    (deepseek.V3_1, (_CALLS,)),
    (QWEN_CODER, ("<tool_call>", "<function=", "<parameter=")),
    (QWEN, ("<tool_call>",)),
    (mistral.NAMED, (mistral.CALLS, mistral.ARGS)),
    (mistral.LISTED, (mistral.CALLS,)),
    (LLAMA, ("<|start_header_id|>",)),
    (LLAMA, ("<|python_tag|>",)),
)


def detect_family(template: str, specials: Container[str]) -> Family:
    """An unknown model is asked for Qwen's JSON, which is plain text and the most widely imitated."""
    found = (family for place in (template, specials) for family, marks in _MARKERS if all(m in place for m in marks))
    return next(found, QWEN)

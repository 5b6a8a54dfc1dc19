"""Telling a model's family from its chat template, or failing that from its special tokens."""

from collections.abc import Container

from ggjit.text.replies import deepseek, mistral
from ggjit.text.replies.family import Family
from ggjit.text.replies.harmony import CHANNEL, HARMONY, MESSAGE
from ggjit.text.replies.llama import LLAMA
from ggjit.text.replies.qwen import QWEN, QWEN_CODER

_CALLS = deepseek.marker("tool calls begin")

# The first whose signs are all there. Fine-tunes keep their base's tokens, so the template has the first word.
_SIGNS = (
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
    """Any other model is asked for Qwen's JSON, which is plain text and the most widely imitated."""
    found = (family for place in (template, specials) for family, signs in _SIGNS if all(s in place for s in signs))
    return next(found, QWEN)

"""A tool, and what a model of Qwen's family writes to call it."""

import json

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
ARGUMENTS = {"city": "Köln", "days": 2}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln", "days": 2}}\n</tool_call>'
REPLY = f"<think>Ask.</think>One moment.{CALL}"
BROKEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", days}}\n</tool_call>'
AS_PROMPTED = 'weather({"city": "Köln", "days": 2})<|im_end|>'  # by the template of the `thinker` fixture
LONG_ARGUMENTS = ARGUMENTS | {"city": 'Köln "🙂"\n' * 12}  # more than the server holds back
LONG_CALL = CALL.replace('"Köln"', json.dumps(LONG_ARGUMENTS["city"]))

"""Reading reasoning and tool calls out of a model's reply, and the grammars that make it write them."""

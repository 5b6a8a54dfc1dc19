"""Parsers for the reasoning and tool calls in a model's reply, and grammars that constrain them."""

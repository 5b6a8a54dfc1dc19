"""From chat messages to the text of a prompt."""

"""Choosing the next token: filters, penalties and constraints."""

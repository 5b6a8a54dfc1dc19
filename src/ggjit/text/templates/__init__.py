"""Renders chat messages into a prompt with a model's Jinja chat template."""

"""Architectures, a file each, and the ways that their weights reach us."""

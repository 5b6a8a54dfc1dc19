"""Attention, and the caches that it reads."""

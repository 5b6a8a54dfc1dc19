"""Attention kernels, and the caches that they read. Start with template.py."""

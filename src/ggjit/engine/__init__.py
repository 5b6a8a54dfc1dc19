"""Requests, the scheduler, the prefix cache, speculative decoding and streams."""

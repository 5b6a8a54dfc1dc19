"""Moved to routing.py."""

from ggjit.ops.routing import within_best_groups as within_best_groups

"""The `ggjit` command: a file for each subcommand, over shared options and output."""

from ggjit.cli.app import main

__all__ = ["main"]

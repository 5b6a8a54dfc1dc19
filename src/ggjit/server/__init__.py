"""OpenAI's HTTP interface over a `Model`. It needs the `server` extra."""

from ggjit.server.app import create_app
from ggjit.server.settings import Settings

__all__ = ["Settings", "create_app"]

"""The server's settings and their defaults, for `ggjit serve` and for Ray Serve."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ggjit.errors import ArgumentError


@dataclass(frozen=True)
class Settings:
    name: str  # the id, in /v1/models and in answers, of a model that is served alone
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # of other sites whose pages may call; "*" is any
    hosts: tuple[str, ...] = ()  # names that Host may give, besides addresses and this machine's own; "*" is any
    queue_size: int = 256  # sequences that may wait while `Model.parallel` run
    max_body: int | None = None  # bytes; by default as limits.py says
    defaults: Mapping[str, Any] = field(default_factory=dict)  # arguments of `Model.stream` that a request leaves out
    pooling: str | None = None  # of embeddings, in place of the model's own

    def __post_init__(self) -> None:
        if self.api_key is not None and not (isinstance(self.api_key, str) and re.fullmatch("[!-~]+", self.api_key)):
            raise ArgumentError("the API key should be printable ASCII with no spaces, and not empty")


def model_name(source: str) -> str:
    """The default id of a model: a file's or a folder's own name, since clients have no need of its path."""
    path = Path(source).expanduser()
    name = path.absolute().name if path.exists() else source
    return name.encode("utf-8", "replace").decode()

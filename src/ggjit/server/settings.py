"""What the one who starts a server chooses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    name: str  # the model's id, in /v1/models and in answers
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # of other sites whose pages may call; "*" is any
    hosts: tuple[str, ...] = ()  # names that Host may give, besides addresses and this machine's own; "*" is any
    queue_size: int = 256  # sequences that may wait while `Model.parallel` run
    max_body: int = 8 << 20  # bytes
    defaults: Mapping[str, Any] = field(default_factory=dict)  # arguments of `Model.stream` that a request leaves out
    pooling: str | None = None  # of embeddings, in place of the model's own

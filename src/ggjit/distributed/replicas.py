"""Many copies of a model on Ray: a class for Ray Data, and the server as a Ray Serve application."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.distributed import cluster
from ggjit.engine.config import SchedulerConfig
from ggjit.engine.outputs import Completion
from ggjit.engine.stream import Stream, finish_all
from ggjit.errors import ArgumentError, FormatError, RangeError, check_number
from ggjit.model import Model
from ggjit.model import load as load_model
from ggjit.server.settings import Settings, model_name

TASKS = ("generate", "chat", "embed")
ROW_ERRORS = (ArgumentError, FormatError, RangeError)  # any other error is not one row's fault, and fails the batch


class BatchWorker:
    """For Ray Data: `rows.map_batches(BatchWorker, fn_constructor_args=[source], ...)` keeps each row and adds to it.

    `column` holds texts or lists of ids, or for "chat" texts or lists of messages. "generate" and "chat" add
    `generated_text`, `generated_tokens` and `finish_reason`, and "embed" adds `embedding`. All add `error`: it is
    empty, or says why a row has no result. `load` has arguments of `ggjit.load`, and `options` those of the task.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        task: str = "generate",
        column: str = "prompt",
        load: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if task not in TASKS:
            raise ArgumentError(f"task must be one of {', '.join(TASKS)}, not {task!r:.60}")
        self._task, self._column, self._options = task, column, options
        self._model = _load(source, load or {})
        # Try the options now, so that an error in them fails the job and is not blamed on each row.
        if task == "embed":
            self._width = self._model.embed([], **options).shape[1]
        else:
            self._stream("Hello" if task == "chat" else [0])

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self._column not in batch:
            raise ArgumentError(f"the rows have no column {self._column!r}, only {', '.join(map(repr, batch)):.200}")
        rows = [each.tolist() if isinstance(each, np.ndarray) else each for each in batch[self._column]]
        errors = [""] * len(rows)
        added = self._embed(rows, errors) if self._task == "embed" else self._generate(rows, errors)
        added["error"] = np.array(errors, object)
        if taken := sorted(added.keys() & set(batch)):
            raise ArgumentError(f"the rows already have a column {taken[0]!r}; rename it or drop it")
        return {**batch, **added}

    def _stream(self, row: Any) -> Stream:
        if self._task == "generate":
            return self._model.stream(row, **self._options)
        if isinstance(row, str):
            row = [{"role": "user", "content": row}]
        elif isinstance(row, list):  # Arrow gives every message the fields that any has
            row = [{k: v for k, v in each.items() if v is not None} if isinstance(each, dict) else each for each in row]
        stream: Stream = self._model.chat(row, stream=True, **self._options)
        return stream

    def _generate(self, rows: list[Any], errors: list[str]) -> dict[str, Any]:
        """Like `generate_many`, but a bad row gets an error of its own and does not fail the others."""
        streams: dict[int, Stream] = {}
        for at, row in enumerate(rows):
            try:
                streams[at] = self._stream(row)
            except ROW_ERRORS as error:
                errors[at] = str(error)
        done = dict(zip(streams, finish_all(list(streams.values())), strict=True))
        answers, tokens = [done.get(at, Completion()) for at in range(len(rows))], np.empty(len(rows), object)
        for at, each in enumerate(answers):
            tokens[at] = each.tokens
        return {
            "generated_text": np.array([each.text for each in answers], object),
            "generated_tokens": tokens,
            "finish_reason": np.array([each.finish_reason or "error" for each in answers], object),
        }

    def _embed(self, rows: list[Any], errors: list[str]) -> dict[str, Any]:
        def embedded(first: int, end: int) -> NDArray[np.float32]:
            """Bisects a range of rows that is refused, so that the good rows still share batches."""
            try:
                return self._model.embed(rows[first:end], **self._options)
            except ROW_ERRORS as error:
                if end - first > 1:
                    return np.concatenate([embedded(first, middle := (first + end) // 2), embedded(middle, end)])
                errors[first] = re.sub("^text 0", "the text", str(error))
                return np.full((1, self._width), np.nan, np.float32)

        return {"embedding": embedded(0, len(rows))}


def serve_app(
    source: str | os.PathLike[str],
    replicas: int = 1,
    *,
    name: str | None = None,
    api_key: str | None = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    queue_size: int = Settings.queue_size,
    max_body: int | None = Settings.max_body,
    defaults: Mapping[str, Any] | None = None,
    load: Mapping[str, Any] | None = None,
    **deployment: Any,
) -> Any:
    """What `ggjit serve` serves, as an application for `ray.serve.run`. Each replica loads the model.

    The options are that command's. `defaults` has the sampling arguments that a request leaves out, `load` arguments of
    `ggjit.load`, and further keywords go to `ray.serve.deployment`, such as `ray_actor_options`.
    """
    serve, load = cluster.require("ray.serve"), dict(load or {})
    check_number("replicas", replicas, 1, whole=True)
    check_number("queue_size", queue_size, 1, whole=True)
    if max_body is not None:
        check_number("max_body", max_body, 1, whole=True)
    name = name or model_name(str(source))
    settings = Settings(name, api_key, _lower(origins), _lower(hosts), queue_size, max_body, dict(defaults or {}))
    if (path := Path(source).expanduser()).exists():  # a replica may run in another folder
        source = os.path.abspath(path)
    options = {
        "name": "ggjit",
        "num_replicas": replicas,
        # Requests wait in the proxy, which would else send them all to the queue of the nearest replica.
        "max_ongoing_requests": int(SchedulerConfig(load.get("parallel", SchedulerConfig.parallel)).parallel),
        "max_queued_requests": queue_size,
        "backpressure_config": {"status_code": 429, "retry_after_s": 1},
    }
    return serve.deployment(**options | deployment)(serve.ingress()(Replica)).bind(source, load, settings)


class Replica:
    def __init__(self, source: str | os.PathLike[str], load: Mapping[str, Any], settings: Settings) -> None:
        cluster.confine_replica()
        self._model, self._settings = _load(source, load), settings

    def __serve_build_asgi_app__(self) -> Any:
        from ggjit.server.app import create_app

        return create_app(self._model, self._settings)

    def __del__(self) -> None:
        if hasattr(self, "_model"):
            self._model.close()


def _lower(names: Iterable[str]) -> tuple[str, ...]:
    """One name alone would be read as its letters, and "*" among those lets anybody in."""
    return tuple(each.lower() for each in ([names] if isinstance(names, str) else names))


def _load(source: str | os.PathLike[str], options: Mapping[str, Any]) -> Model:
    """Loads a model. In an actor it gets one thread for each CPU that Ray assigned to that actor."""
    ray, options = sys.modules.get("ray"), dict(options)
    if ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id() and not options.get("stages"):
        options.setdefault("threads", max(int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)), 1))
    return load_model(source, **options)

"""`ggjit serve`."""

import gc
import ipaddress
import logging
import re
import signal
import sys
import warnings
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Annotated

from typer import BadParameter

from ggjit.cli.generation import SamplingOptions
from ggjit.cli.loading import ModelOptions
from ggjit.cli.options import option
from ggjit.cli.output import printable
from ggjit.engine.config import SchedulerConfig
from ggjit.errors import ArgumentError, UnsupportedError
from ggjit.server.settings import Settings, model_name
from ggjit.weights.pooling import POOLING_CHOICES

EXTRA = ("fastapi", "uvicorn", "prometheus_client")
YOUNG_OBJECTS = 2000  # allocations between garbage collections; a server runs for long, unlike the other commands


@dataclass(frozen=True)
class ServerOptions:
    host: Annotated[str, option("--host ADDRESS", "0.0.0.0 lets other machines in.")] = "127.0.0.1"
    port: Annotated[int, option("--port N", "0 picks a free one.", min=0, max=65535)] = 8080
    api_key: Annotated[
        str | None, option("--api-key KEY", "The key that requests must give.", envvar="GGJIT_API_KEY")
    ] = None
    alias: Annotated[str | None, option("--alias -a NAME", "The model's id in answers.")] = None
    parallel: Annotated[int, option("--parallel -np N", "Sequences at once; each has the whole of -c.", min=1)] = (
        SchedulerConfig.parallel
    )
    queue_size: Annotated[int, option("--queue-size N", "Sequences that may wait.", min=0)] = Settings.queue_size
    max_body: Annotated[
        int | None, option("--max-body BYTES", "The largest request: 8 MiB, or 64 with images or audio.", min=1)
    ] = Settings.max_body
    origins: Annotated[
        list[str] | None, option("--allow-origin ORIGIN", "Let this site's pages call; * is any. May be repeated.")
    ] = None
    hosts: Annotated[
        list[str] | None, option("--allow-host NAME", "Answer to this host name; * is any. May be repeated.")
    ] = None
    pooling: Annotated[
        str | None, option("--pooling KIND", "Of embeddings: mean, last or cls. Default: the model's.")
    ] = None


class _PlainLog(logging.Formatter):
    """Escapes control codes and indents further lines, since a record may quote a request or a model file."""

    def format(self, record: logging.LogRecord) -> str:
        return "ggjit: " + printable(super().format(record), keep="\n").replace("\n", "\n  ")


def serve(
    loading: ModelOptions,
    options: ServerOptions,
    sampling: SamplingOptions,
    verbose: Annotated[bool, option("--verbose -v", "Log each request on stderr.")] = False,
) -> None:
    """Serve OpenAI's interface and a chat page. The sampling flags set what a request leaves out."""
    name, defaults = options.alias or model_name(loading.source), sampling.arguments()
    origins, hosts = tuple(map(_origin, options.origins or ())), tuple(map(_host, options.hosts or ()))
    sizes = options.queue_size, options.max_body
    try:
        settings = Settings(name, options.api_key, origins, hosts, *sizes, defaults, options.pooling)
    except ArgumentError as error:
        raise BadParameter(str(error)) from None
    if options.pooling not in (None, *POOLING_CHOICES):
        raise BadParameter(f"--pooling takes {', '.join(POOLING_CHOICES)}, not {options.pooling!r}")
    if missing := [module for module in EXTRA if find_spec(module) is None]:
        raise UnsupportedError(
            f'the server needs {", ".join(missing)}; run `pip install ".[server]"` in ggjit\'s folder'
        )
    from ggjit.server.app import create_app
    from ggjit.server.running import Server, address_of, bind

    log = logging.StreamHandler()
    log.setFormatter(_PlainLog())
    logging.basicConfig(handlers=[log])
    logging.getLogger("uvicorn.access").setLevel(logging.INFO if verbose else logging.WARNING)
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn hands it on once it has shut down
    try:
        with bind(options.host, options.port) as listener:  # a port that is in use should not cost a download
            local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
            if not local and not options.api_key:
                warnings.warn("anyone who can reach this machine can use the server; --api-key limits it", stacklevel=1)
            settings = replace(settings, hosts=(*hosts, options.host.lower()) if local or hosts else ("*",))
            with loading.load(parallel=options.parallel) as model:
                gc.freeze()  # what is loaded stays, and a request's garbage may hold a large body
                gc.set_threshold(YOUNG_OBJECTS)
                ready = f"Serving {printable(name)} at {address_of(listener)}"
                Server(create_app(model, settings), lambda: print(ready, flush=True)).run([listener])
    finally:
        signal.signal(signal.SIGTERM, before)


def _origin(given: str) -> str:
    """Normalizes an origin to the form that browsers send."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*,\s]+", origin):
        raise BadParameter(f"--allow-origin takes * or one origin, such as http://localhost:3000, not {given!r}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _host(given: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+", given):
        raise BadParameter(f"--allow-host takes * or one name with no port, such as llm.example.com, not {given!r}")
    return given.lower().removesuffix(".")

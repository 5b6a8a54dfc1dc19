"""`ggjit serve`."""

import gc
import ipaddress
import logging
import re
import signal
import sys
import warnings
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter

from ggjit.cli.generation import SamplingOptions
from ggjit.cli.loading import ModelOptions
from ggjit.cli.options import option
from ggjit.cli.output import printable
from ggjit.engine.config import SchedulerConfig
from ggjit.errors import ArgumentError, UnsupportedError, quoted
from ggjit.model import Model
from ggjit.runtime.model_loader import trained_context
from ggjit.server.settings import Settings, model_name
from ggjit.weights.convert import open_model
from ggjit.weights.pooling import POOLING_CHOICES
from ggjit.weights.sources import find

if TYPE_CHECKING:
    from ggjit.server.pool import ModelPool

EXTRA = ("fastapi", "uvicorn", "prometheus_client")
YOUNG_OBJECTS = 2000  # allocations between garbage collections; a server runs for long, unlike the other commands


@dataclass(frozen=True)
class ServerOptions:
    host: Annotated[str, option("--host ADDRESS", "0.0.0.0 lets other machines in.")] = "127.0.0.1"
    port: Annotated[int, option("--port N", "0 picks a free one.", min=0, max=65535)] = 8080
    api_key: Annotated[
        str | None, option("--api-key KEY", "The key that requests must give.", envvar="GGJIT_API_KEY")
    ] = None
    aliases: Annotated[list[str] | None, option("--alias -a NAME", "A model's id. Give one for each model.")] = None
    models_max: Annotated[int, option("--models-max N", "Models loaded at once; 0 is as many as fit.", min=0)] = 0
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
    more: Annotated[list[str] | None, Argument(metavar="MORE", help="Other models to serve beside it.")] = None,
    verbose: Annotated[bool, option("--verbose -v", "Log each request on stderr.")] = False,
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page. Sampling flags set the defaults."""
    sources, defaults = [loading.source, *(more or ())], sampling.arguments()
    names = _names(sources, options.aliases)
    if more:
        _check_shared(loading)
    origins, hosts = tuple(map(_origin, options.origins or ())), tuple(map(_host, options.hosts or ()))
    sizes = options.queue_size, options.max_body
    try:
        settings = Settings(names[0], options.api_key, origins, hosts, *sizes, defaults, options.pooling)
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
            with closing(_pool(loading, options, dict(zip(names, sources, strict=True)))) as pool:
                gc.freeze()  # what is loaded stays, and a request's garbage may hold a large body
                gc.set_threshold(YOUNG_OBJECTS)
                ready = f"Serving {printable(', '.join(names))} at {address_of(listener)}"
                Server(create_app(pool, settings), lambda: print(ready, flush=True)).run([listener])
    finally:
        signal.signal(signal.SIGTERM, before)


def _names(sources: list[str], aliases: list[str] | None) -> list[str]:
    """Each model's id. Files of one name in different folders go by their paths."""
    if aliases and len(aliases) != len(sources):
        raise BadParameter(f"give --alias once for each model, in their order: {len(sources)}, not {len(aliases)}")
    own = list(map(model_name, sources))
    unique = [name if own.count(name) == 1 else printable(source) for name, source in zip(own, sources, strict=True)]
    names = [alias or name for alias, name in zip(aliases or unique, unique, strict=True)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise BadParameter(f"two models are named {quoted(repeated[0])}")
    return names


def _check_shared(loading: ModelOptions) -> None:
    own = {
        "--mmproj": loading.mmproj_file,
        "adapters and control vectors": any(
            (loading.lora, loading.lora_scaled, loading.control_vector, loading.control_vector_scaled)
        ),
        "a draft model": loading.draft not in ("auto", "none", "lookup", "mtp"),
        "flags that change the template or the metadata": any(loading.overrides().values()),
        "--stages": loading.stages,
    }
    if given := [name for name, value in own.items() if value]:
        raise BadParameter(f"{given[0]} would apply to every model; serve that model alone")


def _pool(loading: ModelOptions, options: ServerOptions, sources: dict[str, str]) -> "ModelPool":
    """A lone model is loaded now. Several are only found, or downloaded, so that a mistyped name fails at once."""
    from ggjit.server.pool import ModelPool, ServedModel

    def served(name: str, source: str) -> ServedModel:
        def load() -> Model:
            context = min(loading.context, trained_context(each.open())) if loading.context > 0 else 0
            own = replace(loading, model=source, path=None, repo=None, repo_file=None, context=context)
            return own.load(options.parallel)

        each = ServedModel(name, partial(open_model, source, loading.quant, loading.mmproj))
        if len(sources) == 1:
            each.model = loading.load(options.parallel)
        else:
            find(source)
            each.load, each.aliases, each.context = load, (source, name.removesuffix(".gguf")), max(loading.context, 0)
        return each

    return ModelPool([served(*each) for each in sources.items()], options.parallel, options.models_max)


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

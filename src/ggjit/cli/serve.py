"""`ggjit serve`."""

import gc
import ipaddress
import logging
import re
import signal
import sys
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from ggjit.cli.answering import SamplingOptions
from ggjit.cli.loading import ModelOptions
from ggjit.cli.output import printable
from ggjit.engine.scheduler import SchedulerConfig
from ggjit.errors import UnsupportedError

EXTRA = ("fastapi", "uvicorn", "prometheus_client")
POOLINGS = ("mean", "last", "cls")
YOUNG_OBJECTS = 2000  # between collections; far fewer than suits a command that soon ends


@dataclass(frozen=True)
class ServerOptions:
    host: Annotated[str, Option("--host", metavar="ADDRESS", help="0.0.0.0 lets other machines in.")] = "127.0.0.1"
    port: Annotated[int, Option("--port", min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8080
    api_key: Annotated[
        str | None, Option("--api-key", envvar="GGJIT_API_KEY", metavar="KEY", help="The key that requests must give.")
    ] = None
    alias: Annotated[str | None, Option("--alias", "-a", metavar="NAME", help="The model's id in answers.")] = None
    parallel: Annotated[
        int, Option("--parallel", "-np", min=1, metavar="N", help="Sequences at once; each has the whole of -c.")
    ] = SchedulerConfig.parallel
    queue_size: Annotated[int, Option("--queue-size", min=0, metavar="N", help="Sequences that may wait.")] = 256
    max_body: Annotated[int, Option("--max-body", min=1, metavar="BYTES", help="The largest request.")] = 8 << 20
    origins: Annotated[
        list[str] | None,
        Option("--allow-origin", metavar="ORIGIN", help="Let this site's pages call; * is any. May be repeated."),
    ] = None
    hosts: Annotated[
        list[str] | None,
        Option("--allow-host", metavar="NAME", help="Answer to this host name; * is any. May be repeated."),
    ] = None
    pooling: Annotated[
        str | None, Option("--pooling", metavar="KIND", help="Of embeddings: mean, last or cls. Default: the model's.")
    ] = None


class _PlainLog(logging.Formatter):
    """A record may quote a request or a model's file, whose text must neither act on a terminal nor pass for a line."""

    def format(self, record: logging.LogRecord) -> str:
        return "ggjit: " + printable(super().format(record), keep="\n").replace("\n", "\n  ")


def serve(
    loading: ModelOptions,
    options: ServerOptions,
    sampling: SamplingOptions,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Log each request on stderr.")] = False,
) -> None:
    """Serve OpenAI's interface and a chat page. The sampling flags set what a request leaves out."""
    name, defaults = options.alias or _name(loading.source), sampling.arguments()
    origins, hosts = tuple(map(_origin, options.origins or ())), tuple(map(_host, options.hosts or ()))
    if options.api_key is not None and not re.fullmatch("[!-~]+", options.api_key):
        raise BadParameter("the API key should be printable ASCII with no spaces, and not empty")
    if options.pooling not in (None, *POOLINGS):
        raise BadParameter(f"--pooling takes {', '.join(POOLINGS)}, not {options.pooling!r}")
    if missing := [module for module in EXTRA if find_spec(module) is None]:
        raise UnsupportedError(
            f'the server needs {", ".join(missing)}; run `pip install ".[server]"` in ggjit\'s folder'
        )
    from ggjit.server import Settings, create_app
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
            hosts = (*hosts, options.host.lower()) if local or hosts else ("*",)
            sizes = options.queue_size, options.max_body
            settings = Settings(name, options.api_key, origins, hosts, *sizes, defaults, options.pooling)
            with loading.load(parallel=options.parallel) as model:
                gc.freeze()  # what is loaded stays, and a request's garbage may hold a large body
                gc.set_threshold(YOUNG_OBJECTS)
                ready = f"Serving {printable(name)} at {address_of(listener)}"
                Server(create_app(model, settings), lambda: print(ready, flush=True)).run([listener])
    finally:
        signal.signal(signal.SIGTERM, before)


def _name(source: str) -> str:
    """A file's or a folder's own name, since clients have no need of its path."""
    path = Path(source).expanduser()
    name = path.absolute().name if path.exists() else source
    return name.encode("utf-8", "replace").decode()


def _origin(given: str) -> str:
    """As a browser spells it."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*,\s]+", origin):
        raise BadParameter(f"--allow-origin takes * or one origin, such as http://localhost:3000, not {given!r}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _host(given: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+", given):
        raise BadParameter(f"--allow-host takes * or one name with no port, such as llm.example.com, not {given!r}")
    return given.lower().removesuffix(".")

"""Serves the chat page, whose files are in `page/`."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Response, params

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Trusted types make the browser refuse any string that a script gives it as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_page(app: FastAPI, keyed: Sequence[params.Depends]) -> None:
    """Adds the page's routes. Its files need no key; `keyed` guards whatever else it calls."""
    for file in (files("ggjit.server") / "page").iterdir():
        if kind := _TYPES.get(PurePath(file.name).suffix):
            _add_file(app, "/" + file.name.removesuffix("index.html"), file.read_bytes(), kind)


def _add_file(app: FastAPI, path: str, content: bytes, kind: str) -> None:
    @app.api_route(path, methods=["GET", "HEAD"])
    async def file() -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)

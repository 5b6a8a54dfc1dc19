"""Serves the chat page, whose files are in `page/`."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Trusted types make the browser refuse any string that a script gives it as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_page(app: FastAPI) -> None:
    """Adds a route for each file. None needs the key."""
    for file in (files("ggjit.server") / "page").iterdir():
        if kind := _TYPES.get(PurePath(file.name).suffix):
            _add_file(app, "/" + file.name.removesuffix("index.html"), file.read_bytes(), kind)


def _add_file(app: FastAPI, path: str, content: bytes, kind: str) -> None:
    @app.api_route(path, methods=["GET", "HEAD"])
    async def file() -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)

"""The FastAPI app: its routes, middleware and chat page."""

import time
from functools import partial

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ggjit.model import Model
from ggjit.server import schemas
from ggjit.server.adapters import adapter_names
from ggjit.server.audio import AudioRequest, transcribe
from ggjit.server.chat import chat
from ggjit.server.chat_page import add_page
from ggjit.server.completions import complete
from ggjit.server.embeddings import embed
from ggjit.server.errors import ApiError, explain
from ggjit.server.exchange import Exchange, Handler, Json, S
from ggjit.server.guards import SiteGuard, check_key
from ggjit.server.health import Health
from ggjit.server.infill import infill
from ggjit.server.metrics import MetricsMiddleware
from ggjit.server.rerank import RerankRequest, rerank
from ggjit.server.service import Service
from ggjit.server.settings import Settings
from ggjit.server.tokens import detokenize, tokenize


def create_app(model: Model, settings: Settings) -> FastAPI:
    """An ASGI app that serves `model`, which stays the caller's to close. It may be mounted under a prefix."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # FastAPI's own pages load their scripts from a CDN
    app.state.service = service = Service(model, settings)
    _add_api_routes(app, service)

    check_health = Health(service).check

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/v1/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        return await check_health()

    for failure in (ApiError, HTTPException, Exception):
        app.add_exception_handler(failure, _failed)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
            allow_private_network=True,
        )
    app.add_middleware(SiteGuard, settings=settings)
    app.add_middleware(MetricsMiddleware, metrics=service.metrics)
    return app


def _add_api_routes(app: FastAPI, service: Service) -> None:
    """The routes that need the key."""
    settings, model = service.settings, service.model

    async def authorize(request: Request) -> None:
        check_key(request.headers, settings.api_key or "")

    keyed = [Depends(authorize)] if settings.api_key else []
    add_page(app, keyed)

    def post(path: str, schema: type[S], handler: Handler[S]) -> None:
        @app.post(path, dependencies=keyed)
        async def exchange() -> Response:
            return Exchange(service, schema, handler)

    post("/v1/chat/completions", schemas.ChatRequest, chat)
    post("/v1/completions", schemas.CompletionRequest, complete)
    post("/v1/embeddings", schemas.EmbeddingRequest, embed)
    post("/v1/audio/transcriptions", AudioRequest, partial(transcribe, "transcribe"))
    post("/v1/audio/translations", AudioRequest, partial(transcribe, "translate"))
    post("/infill", schemas.InfillRequest, infill)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        post(path, RerankRequest, rerank)
    post("/tokenize", schemas.TokenizeRequest, tokenize)
    post("/detokenize", schemas.DetokenizeRequest, detokenize)
    meta = {"n_ctx": model.context, "n_ctx_train": model.trained_context, "n_vocab": model.vocab_size}
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "ggjit", "meta": meta}
    cards = {name: card | {"id": name, "parent": settings.name} for name in adapter_names(model, settings.name)}

    @app.get("/v1/models", dependencies=keyed)
    async def models() -> Json:
        return {"object": "list", "data": [card, *cards.values()]}

    @app.get("/v1/models/{name:path}", dependencies=keyed)
    async def one_model(name: str) -> Json:
        if name != settings.name and name not in cards:
            message = f"there is no model {name!r:.100}; this server has {settings.name!r}"
            raise ApiError(404, message, "model", "model_not_found")
        return cards.get(name, card)

    @app.get("/lora-adapters", dependencies=keyed)
    async def lora_adapters() -> list[Json]:
        return [{"id": at, "path": each.path, "scale": each.scale} for at, each in enumerate(model.adapters.loras)]

    @app.get("/metrics", dependencies=keyed)
    def metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), media_type=kind)


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']!r:.100}"
        error = ApiError(error.status_code, message, headers=error.headers)
    return explain(error, generating=False).response()

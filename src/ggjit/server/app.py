"""The FastAPI app: its routes and middleware."""

from functools import partial

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ggjit.model import Model
from ggjit.server import catalog
from ggjit.server.audio import AudioRequest, transcribe
from ggjit.server.chat_page import add_page
from ggjit.server.chat_request import ChatRequest
from ggjit.server.completions import CompletionRequest, complete
from ggjit.server.embeddings import EmbeddingRequest, embed
from ggjit.server.errors import ApiError, explain
from ggjit.server.exchange import Exchange, Handler, Json, S
from ggjit.server.guards import SiteGuard, check_key
from ggjit.server.health import Health
from ggjit.server.infill import InfillRequest, infill
from ggjit.server.markdown import MarkdownRequest, parse_markdown
from ggjit.server.metrics import MetricsMiddleware
from ggjit.server.pool import ModelPool, ServedModel
from ggjit.server.protocols import anthropic, ollama, ollama_models, openai_chat, responses
from ggjit.server.protocols.response_store import ResponseStore
from ggjit.server.protocols.responses_input import ResponsesRequest
from ggjit.server.rerank import RerankRequest, rerank
from ggjit.server.schemas import Body
from ggjit.server.service import Service
from ggjit.server.settings import Settings
from ggjit.server.tokens import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from ggjit.server.wire import wire_for
from ggjit.weights.checkpoint import ModelFile


def create_app(models: Model | ModelPool, settings: Settings) -> FastAPI:
    """An ASGI app that serves `models`, which stay the caller's to close. It may be mounted under a prefix."""
    if isinstance(models, Model):
        only = ServedModel(settings.name, partial(ModelFile, models.metadata, {}), model=models)
        models = ModelPool([only], models.parallel)
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # FastAPI's own pages load their scripts from a CDN
    app.state.service = service = Service(models, settings)
    _add_api_routes(app, service)
    add_page(app)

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
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
            allow_private_network=True,
        )
    app.add_middleware(SiteGuard, settings=settings)
    app.add_middleware(MetricsMiddleware, metrics=service.metrics)
    return app


def _add_api_routes(app: FastAPI, service: Service) -> None:
    """The routes that need the key."""
    settings, store = service.settings, ResponseStore()

    async def authorize(request: Request) -> None:
        check_key(request.headers, settings.api_key or "")

    keyed = [Depends(authorize)] if settings.api_key else []

    def route(methods: str, path: str, schema: type[S], handler: Handler[S]) -> None:
        @app.api_route(path, methods=methods.split(), dependencies=keyed)
        async def exchange() -> Response:
            return Exchange(service, schema, handler)

    route("POST", "/v1/chat/completions", ChatRequest, openai_chat.chat)
    route("POST", "/v1/completions", CompletionRequest, complete)
    route("POST", "/v1/embeddings", EmbeddingRequest, embed)
    route("POST", "/v1/audio/transcriptions", AudioRequest, partial(transcribe, "transcribe"))
    route("POST", "/v1/audio/translations", AudioRequest, partial(transcribe, "translate"))
    route("POST", "/v1/responses", ResponsesRequest, partial(responses.respond, store))
    route("GET", "/v1/responses/{id}", responses.StoredResponse, partial(responses.retrieve, store))
    route("DELETE", "/v1/responses/{id}", responses.StoredResponse, partial(responses.delete, store))

    route("POST", "/v1/messages", anthropic.MessagesRequest, anthropic.messages)
    route("POST", "/v1/messages/count_tokens", anthropic.MessagesRequest, anthropic.count_tokens)

    route("POST", "/api/chat", ollama.OllamaChat, ollama.chat)
    route("POST", "/api/generate", ollama.Generate, ollama.generate)
    route("POST", "/api/embed", ollama.Embed, ollama.embed)
    route("POST", "/api/embeddings", ollama.Embed, ollama.embed_one)
    route("POST", "/api/show", ollama_models.Named, ollama_models.show)
    route("POST", "/api/pull", ollama_models.Named, ollama_models.pull)
    route("GET HEAD", "/api/tags", ollama_models.Named, ollama_models.tags)
    route("GET", "/api/ps", ollama_models.Named, ollama_models.ps)
    route("GET HEAD", "/api/version", ollama_models.Named, ollama_models.version)

    route("POST", "/infill", InfillRequest, infill)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        route("POST", path, RerankRequest, rerank)
    route("POST", "/tokenize", TokenizeRequest, tokenize)
    route("POST", "/detokenize", DetokenizeRequest, detokenize)
    route("POST", "/markdown", MarkdownRequest, parse_markdown)
    route("GET", "/props", Body, catalog.props)
    route("GET", "/lora-adapters", Body, catalog.lora_adapters)

    @app.get("/v1/models", dependencies=keyed)
    async def models(request: Request) -> Json:
        return catalog.model_list(service.pool, anthropic="anthropic-version" in request.headers)

    @app.get("/v1/models/{name:path}", dependencies=keyed)
    async def one_model(request: Request, name: str) -> Json:
        cards: dict[str, Json] = {card["id"]: card for card in (await models(request))["data"]}
        if name not in cards:
            raise service.pool.unknown(name)
        return cards[name]

    @app.get("/metrics", dependencies=keyed)
    async def metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), media_type=kind)


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']!r:.100}"
        error = ApiError(error.status_code, message, headers=error.headers)
    return wire_for(request.scope).refusal(explain(error, generating=False))

"""The FastAPI app: its settings, routes and middleware."""

import hmac
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from . import page
from .access_log import AccessLog
from .cross_site import CrossSiteGuard
from .endpoints import Answer, Endpoints
from .exchange import Exchange, json_response, problem_response
from .media_lane import MediaLane
from .problems import Problem
from .retrieval import Retrieval
from .served import Served
from .worker import Worker


@dataclass(frozen=True)
class Settings:
    api_key: str | None
    max_body: int  # bytes
    max_queue: int  # sequences
    pooling: str | None  # None for the model's own
    max_body_with_media: int = 0  # if it is more, the rest must be a chat's images and sound
    origins: tuple[str, ...] = ()  # of the other sites whose pages may call it
    host_names: tuple[str, ...] = ()  # by which other machines may call this one


def create_app(
    served: Served, settings: Settings, embedder: Served | None = None, reranker: Served | None = None
) -> FastAPI:
    """embedder, reranker: further models, which answer /embeddings and /rerank in place of the main one."""
    others = [model for model in (embedder, reranker) if model is not None]
    worker = Worker(served.engine, settings.max_queue, [model.engine for model in others])
    endpoints = Endpoints(served, settings.max_queue, settings.max_body)
    retrieval = Retrieval(embedder or served, reranker or served, settings.pooling, settings.max_body)
    media = MediaLane(settings.max_body_with_media)
    has_tower = cache(served.runtime.tower_source.may_have)
    card = {"object": "model", "created": int(time.time()), "owned_by": "gemma3n"}
    cards = [{"id": model.name, **card, "max_model_len": model.engine.limit} for model in [served, *others]]

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        worker.start()
        try:
            yield
        finally:
            worker.stop()

    def has_key(request: Request) -> bool:
        if not settings.api_key:
            return False
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), settings.api_key.encode())

    async def require_key(request: Request) -> None:
        if settings.api_key and not has_key(request):
            raise Problem(401, "the API key is missing or wrong", code="invalid_api_key")

    async def refuse(request: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            error = Problem(error.status_code, f"{error.detail}: {request.method} {request.url.path:.200}")
        return problem_response(error)

    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers={Problem: refuse, HTTPException: refuse})
    app.state.worker = worker
    guarded = APIRouter(dependencies=[Depends(require_key)])

    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> Response:
        return json_response({"status": "ok"}) if worker.alive else problem_response(Problem(503, "the engine stopped"))

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/props")
    def properties() -> Response:
        """Under llama.cpp's names."""
        return json_response(
            {"model": served.name, "modalities": {"vision": has_tower("image"), "audio": has_tower("audio")}}
        )

    @guarded.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": cards})

    @guarded.get("/models/{name:path}")
    async def model(name: str) -> Response:
        for card in cards:
            if card["id"] == name:
                return json_response(card)
        raise Problem(404, f"this server's model is {served.name}", "model", "model_not_found")

    def post(path: str, prepare: Callable[[bytes], Answer], lane: MediaLane | None = None) -> None:
        async def exchange() -> Response:
            return Exchange(prepare, worker, settings.max_body, lane)

        guarded.post(path)(exchange)

    post("/chat/completions", endpoints.chat, media)
    post("/responses", endpoints.respond, media)
    post("/completions", endpoints.complete)
    post("/embeddings", retrieval.embed, media)
    post("/rerank", retrieval.rerank)
    post("/tokenize", endpoints.tokenize)
    post("/detokenize", endpoints.detokenize)
    for prefix in ("/v1", ""):
        app.include_router(guarded, prefix=prefix)
    app.include_router(page.router)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    app.add_middleware(CrossSiteGuard, origins=settings.origins, names=settings.host_names, has_key=has_key)
    app.add_middleware(AccessLog)
    return app

"""The life of one POST request: read within limits, queued, answered, and cancelled if the client leaves."""

import asyncio
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .endpoints import Answer
from .jobs import Job
from .media_lane import MediaLane
from .problems import Problem, too_large
from .protocol.replies import JSON, Events
from .worker import Worker

BODY_SECONDS = 60
_CLIENT_LEFT = 499
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encoded(body), status, headers, "application/json")


def problem_response(problem: Problem) -> Response:
    return json_response(problem.body, problem.status, problem.headers)


class Exchange(Response):
    def __init__(
        self, prepare: Callable[[bytes], Answer], worker: Worker, max_body: int, media: MediaLane | None = None
    ) -> None:
        super().__init__()
        self._prepare = prepare
        self._worker = worker
        self._max_body = max_body
        self._media = media

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status = await self._answer(scope, receive, send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            problem = Problem.of(error)
            status = problem.status
            await problem_response(problem)(scope, receive, send)
        scope["outcome"] = status
        self._worker.metrics.requests.labels(status).inc()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> int:
        request = Request(scope, receive)
        data = await _body(request, max(self._max_body, self._media.max_body if self._media else 0))
        self._worker.require_room()  # before the work of tokenizing
        if self._media and self._media.takes(data):
            answer = await self._media.prepared(partial(self._prepare, data), request)
        elif len(data) > self._max_body:
            raise too_large(self._max_body)
        else:
            answer = await run_in_threadpool(self._prepare, data)
        job = answer.job
        if job is None:
            await json_response(answer.whole())(scope, receive, send)
            return 200
        self._worker.submit(job)
        watcher = asyncio.create_task(_cancel_on_leaving(job, receive))
        try:
            if answer.streamed:
                return await _stream(job, answer.streamed, send)
            await _until_done(job)
            response = await run_in_threadpool(lambda: json_response(answer.whole()))
            await response(scope, receive, send)
            return 200
        finally:
            watcher.cancel()
            job.cancel()
            self._worker.let_go(job)


async def _body(request: Request, limit: int) -> bytes:
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large(limit)
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > limit:
                    raise too_large(limit)
    except TimeoutError:
        raise Problem(408, f"the body did not arrive within {BODY_SECONDS} s") from None
    return bytes(data)


async def _cancel_on_leaving(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.cancel()


async def _until_done(job: Job) -> None:
    async for _ in job.pieces():
        pass
    if job.cancelled:
        raise ClientDisconnect


async def _stream(job: Job, reply: Events, send: Send) -> int:
    async def events(bodies: Sequence[JSON | str], more: bool = True) -> None:
        await send({"type": "http.response.body", "body": b"".join(map(_event, bodies)), "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await events(reply.opening())
    try:
        async for pieces in job.pieces():
            chunks = [chunk for index, piece in pieces for chunk in reply.chunks(index, piece)]
            if chunks:
                await events(chunks)
    except Exception as error:  # the status has been sent
        problem = Problem.of(error)
        await events([reply.failure(problem)], more=False)
        return problem.status
    if job.cancelled:
        return _CLIENT_LEFT
    await events(reply.closing(), more=False)
    return 200


def _event(body: JSON | str) -> bytes:
    if isinstance(body, str):
        return b"data: %b\n\n" % body.encode()
    name = b"event: %b\n" % body["type"].encode() if "type" in body else b""
    return name + b"data: %b\n\n" % _encoded(body)


def _encoded(body: Any) -> bytes:
    return json.dumps(body, allow_nan=False, separators=(",", ":")).encode()

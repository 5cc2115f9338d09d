"""A separate queue for requests with images or sound, so that their wait for the towers holds up no other request."""

import asyncio
import re
from collections.abc import Callable

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request

from .endpoints import Answer
from .problems import Problem

MAX_WAITING = 32  # each holds its body in memory
_MEDIA_PART = re.compile(rb'"type"\s*:\s*"(?:input_)?(?:image|audio)')


class MediaLane:
    def __init__(self, max_body: int) -> None:
        self.max_body = max_body
        self._waiting = 0
        self._turns = asyncio.Semaphore(2)  # two, so that a request whose image is cached need not wait for a new one

    def takes(self, data: bytes) -> bool:
        return bool(_MEDIA_PART.search(data))

    async def prepared(self, prepare: Callable[[], Answer], request: Request) -> Answer:
        if self._waiting >= MAX_WAITING:
            raise Problem(429, f"{MAX_WAITING} requests with images or sound are waiting already", code="queue_full")
        self._waiting += 1
        try:
            async with self._turns:
                if await request.is_disconnected():
                    raise ClientDisconnect
                return await run_in_threadpool(prepare)
        finally:
            self._waiting -= 1

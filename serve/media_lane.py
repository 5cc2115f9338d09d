"""Chats with images or sound wait for the towers in a line of their own, so that they hold up no other request."""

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
        self.max_body, self._waiting = max_body, 0
        self._turns = asyncio.Semaphore(2)  # the second can be about a remembered image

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

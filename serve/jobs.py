"""A job: the engine requests of one HTTP request. The worker's thread computes it, and the event loop waits for it."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

from ..engine.engine import Engine
from ..engine.requests import EngineRequest
from ..engine.results import Piece
from ..scheduling import MAX_RUNNING

_MAX_SHARE = MAX_RUNNING // 2  # of one job's requests in the engine, so that others still get a turn
_MAX_UNSENT_STEPS = 64  # beyond them, pieces stay with their requests, which then pause
Pieces = list[tuple[int, Piece]]  # each with the index of its request


class Job:
    def __init__(
        self, requests: Sequence[EngineRequest], places: int | None = None, engine: Engine | None = None
    ) -> None:
        self.engine = engine  # by default, the server's first
        self.requests = list(requests)
        self._released = 0  # requests that have joined the engine
        self.places = places or len(requests)  # in the queue
        self.arrived = time.perf_counter()
        self.cancelled = False
        self.error: Exception | None = None
        self.holders = 2  # the worker and the exchange. Its places are free when both have let go
        self._collected = 0  # steps with pieces that the worker's thread has collected
        self._sent = 0  # and those that the event loop has sent
        self._news: asyncio.Queue[Pieces | None] = asyncio.Queue()

    # For the worker's thread

    @property
    def done(self) -> bool:
        return self.cancelled or all(request.done for request in self.requests)

    def release(self) -> list[EngineRequest]:
        """The requests that may join the engine now."""
        start = self._released
        finished = sum(1 for request in self.requests if request.done)
        self._released = min(len(self.requests), _MAX_SHARE + finished)
        return self.requests[start : self._released]

    def collect(self) -> Pieces:
        """The new pieces. One request's failure ends them all."""
        error = next((request.error for request in self.requests if request.error), None)
        if error:
            self.fail(error)
        pieces: Pieces = []
        if self._collected - self._sent >= _MAX_UNSENT_STEPS and not self.done:
            return pieces
        for index, request in enumerate(self.requests):
            pieces += [(index, piece) for piece in request.pieces]
            request.pieces.clear()
        if pieces:
            self._collected += 1
        return [] if self.cancelled else pieces

    def fail(self, error: Exception) -> None:
        self.error = error
        self.cancel()

    # For the event loop

    def cancel(self) -> None:
        self.cancelled = True
        for request in self.requests:
            request.cancelled = True

    def deliver(self, pieces: Pieces, done: bool) -> None:
        self._news.put_nowait(pieces)
        if done:
            self._news.put_nowait(None)

    async def pieces(self) -> AsyncIterator[Pieces]:
        """Until the job has ended, for whatever reason. Raises if it failed."""
        while (pieces := await self._news.get()) is not None:
            yield pieces
            if pieces:
                self._sent += 1
        if self.error:
            raise self.error

"""Closes unfinished streams when Python exits. The collector might do that after their modules are gone."""

import atexit
import weakref
from collections.abc import Generator
from contextlib import suppress

from .results import Piece

Stream = Generator[Piece, None, None]
_streams: weakref.WeakSet[Stream] = weakref.WeakSet()


def closed_at_exit(stream: Stream) -> Stream:
    _streams.add(stream)
    return stream


@atexit.register
def _close_all() -> None:
    for stream in list(_streams):
        with suppress(ValueError):  # a daemon thread is running it
            stream.close()

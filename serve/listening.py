"""The socket, and uvicorn's life on it."""

import signal
import socket

import uvicorn
from fastapi import FastAPI

from ..errors import InvalidArgument

GRACE_SECONDS = 600  # that accepted requests get to finish after SIGTERM


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise InvalidArgument(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a streamed token can wait 40 ms
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=GRACE_SECONDS)
    server = uvicorn.Server(config)
    # For a signal that comes before uvicorn's own handler, and for the one that it raises again when it is done.
    signal.signal(getattr(signal, "SIGBREAK", signal.SIGTERM), lambda *_: setattr(server, "should_exit", True))
    return server

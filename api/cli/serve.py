"""`gemma3n serve`."""

import os
import re
import warnings
from argparse import Namespace

from ...errors import InvalidArgument
from ...model import Config
from .common import note, require_extra
from .serving import open_beside, open_served

_MAX_BODY = 2 << 20  # bytes
_MAX_BODY_WITH_MEDIA = 32 << 20


def run(args: Namespace) -> None:
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client")
    from ...serve.app import Settings, create_app
    from ...serve.listening import address, host_names, is_loopback, listen, make_server

    key = _api_key(args.api_key)
    origins = tuple(map(_origin, args.cors))
    with listen(args.host, args.port) as listener:  # first: a port that is taken should not wait for a download
        if key is None and not is_loopback(listener):
            warnings.warn("anyone who can reach this machine can use the server; set --api-key", stacklevel=1)
        served = open_served(args)
        embedder = open_beside(args.embedder, args, Config.require_embedding, "embed")
        reranker = open_beside(args.reranker, args, Config.require_ranking, "rank documents")
        settings = Settings(
            api_key=key,
            max_body=args.max_body_size or _MAX_BODY,
            max_queue=args.max_queue,
            pooling=args.pooling,
            max_body_with_media=args.max_body_size or _MAX_BODY_WITH_MEDIA,
            origins=origins,
            host_names=host_names(listener, args.host),
        )
        server = make_server(create_app(served, settings, embedder, reranker))
        note(f"Serving {served.name} at {address(listener)}/v1")
        note(f"To chat, open {address(listener)}")
        server.run([listener])
    if server.was_interrupted:
        raise KeyboardInterrupt


def _api_key(flag: str | None) -> str | None:
    key = os.environ.get("GEMMA3N_API_KEY") if flag is None else flag
    if key is None:
        return None
    if not key or not key.isascii() or not key.isprintable() or key != key.strip():
        raise InvalidArgument("the API key must be printable ASCII, not empty, and without spaces at its ends")
    return key


def _origin(flag: str) -> str:
    origin = flag.rstrip("/").lower()
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s]+", origin):
        raise InvalidArgument(f"--cors takes an origin such as https://example.com:8080, or *, not {origin!r}")
    return origin

import ipaddress
import logging
import os
import re
import warnings
from argparse import Namespace

from ...errors import InvalidArgument
from ...model.specs import Purpose
from .common import note, require_extra
from .serving import open_beside, open_served

_MAX_BODY, _MAX_BODY_WITH_MEDIA = 2 << 20, 32 << 20


def run(args: Namespace) -> None:
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client")
    from ...serve.app import Settings, create_app
    from ...serve.listening import address, listen, make_server

    key = os.environ.get("GEMMA3N_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise InvalidArgument("the API key must be printable ASCII, not empty, and without spaces at its ends")
    origins = tuple(origin.rstrip("/").lower() for origin in args.cors)
    if wrong := [origin for origin in origins if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s]+", origin)]:
        raise InvalidArgument(f"--cors takes an origin such as https://example.com:8080, or *, not {wrong[0]!r}")
    with listen(args.host, args.port) as listener:  # first: a port that is taken should not wait for a download
        if key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            warnings.warn("anyone who can reach this machine can use the server; set --api-key", stacklevel=1)
        served = open_served(args)
        embedder = open_beside(args.embedder, args, "embed", Purpose.EMBED, Purpose.GENERATE)
        reranker, size = open_beside(args.reranker, args, "rank documents", Purpose.RANK), args.max_body_size
        settings = Settings(key, size or _MAX_BODY, args.max_queue, args.pooling, size or _MAX_BODY_WITH_MEDIA, origins)
        server = make_server(create_app(served, settings, embedder, reranker))
        log = logging.getLogger("gemma3n.serve")
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        note(f"Serving {served.name} at {address(listener)}/v1")
        note(f"To chat, open {address(listener)}")
        server.run([listener])

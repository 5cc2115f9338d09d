"""The chat page. It holds nothing secret, so it needs no key."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

_TYPES = {"index.html": "text/html", "chat.css": "text/css", "chat.js": "text/javascript"}
_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; media-src data:"
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}

router = APIRouter()


@router.get("/")
def index() -> Response:
    return asset("index.html")


@router.get("/page/{name}")
def asset(name: str) -> Response:
    if name not in _TYPES:
        raise HTTPException(404)
    return Response((files(__name__) / name).read_bytes(), headers=_HEADERS, media_type=_TYPES[name])

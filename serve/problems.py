"""HTTP errors, in OpenAI's shape."""

import logging
from typing import Any

from ..errors import ChatTemplateError, Error, InvalidArgument, PromptTooLong

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class Problem(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        if isinstance(error, Problem):
            return error
        if isinstance(error, PromptTooLong):  # clients look for these very words
            return cls(400, f"prompt is too long: {error}", code="context_length_exceeded")
        if isinstance(error, InvalidArgument | ChatTemplateError):
            return cls(400, str(error))
        logging.getLogger("gemma3n.serve").error("a request failed", exc_info=error)
        return cls(500, str(error) if isinstance(error, Error) else "the request failed; the server's log says why")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


def too_large(limit: int) -> Problem:
    return Problem(413, f"the body is larger than {limit} bytes", code="request_too_large")

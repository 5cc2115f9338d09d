"""Requests to the Hugging Face hub: retries, a token that it rejects, and errors that name their cause."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

from ...errors import DownloadFailed, Error, ModelNotFound
from .names import HubName

RETRY_WAITS: tuple[float, ...] = (1, 2, 4, 8)  # in seconds, before each further attempt
_LONGEST_WAIT = 60
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)  # those that huggingface_hub takes for transient

Token = Literal[False] | None  # as huggingface_hub has it: None sends the user's token, and False sends none
_T = TypeVar("_T")


def ask(
    name: HubName, request: Callable[[Token], _T], retry_on: tuple[type[Exception], ...] = (), patient: bool = True
) -> _T:
    """Makes the request. If `patient`, it is repeated while the hub is busy, and after the errors in `retry_on`."""
    with _explained(name):
        for usual_wait in RETRY_WAITS if patient else ():
            try:
                return _with_working_token(name, request)
            except Exception as error:
                if _status(error) not in _BUSY_STATUSES and not isinstance(error, retry_on):
                    raise
                asked_wait = _header(error, "Retry-After")
                wait = int(asked_wait) if asked_wait.isdecimal() else usual_wait
                if wait > _LONGEST_WAIT:
                    raise
                time.sleep(wait)
        return _with_working_token(name, request)


def _with_working_token(name: HubName, request: Callable[[Token], _T]) -> _T:
    """The hub rejects an expired or revoked token even for a public repository, which needs none."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return request(None)
    except HfHubHTTPError as error:
        if _status(error) != 401 or "Authorization" not in error.response.request.headers:
            raise
        rejection = error
    try:
        return request(False)
    except HfHubHTTPError as error:
        if _status(error) not in (401, 403):
            raise
        if _header(rejection, "X-Error-Code"):  # the hub objects to the repository, and not to the token
            raise rejection from None
    cause = _header(rejection, "X-Error-Message") or "401 Unauthorized"
    raise DownloadFailed(
        f"Hugging Face rejects your token ({cause}), and does not give {name.repo} without one. "
        "Run `hf auth login` with a new token, or replace HF_TOKEN if that is set"
    )


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    return None if response is None else response.status_code


def _header(error: Exception, key: str) -> str:
    response = getattr(error, "response", None)
    return "" if response is None else response.headers.get(key, "")


@contextmanager
def _explained(name: HubName) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        yield
    except Error:
        raise
    except GatedRepoError:
        raise DownloadFailed(
            f"{name.repo} is gated. Accept its terms at https://huggingface.co/{name.repo}, "
            "then run `hf auth login` with a current token"
        ) from None
    except RevisionNotFoundError:
        raise ModelNotFound(f"{name.repo} has no branch, tag or commit named {name.revision or 'main'}") from None
    except (RepositoryNotFoundError, HFValidationError):
        raise ModelNotFound(
            f"{name.repo} is neither a local path nor a model on Hugging Face. If it is private, run `hf auth login`"
        ) from None
    except Exception as error:  # the HTTP library's errors share no base class with the hub's
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise DownloadFailed(f"cannot download {name} from Hugging Face: {reason}") from error

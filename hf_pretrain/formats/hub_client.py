"""What pushing needs of the Hub's client beyond its options: a time limit, and a reading of its errors."""

import contextlib
import email.utils
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from huggingface_hub import set_client_factory
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import _http, parse_ratelimit_headers

_time_limits: list[float] = []  # One for each `time_limit` that is open, in any thread.


def underlying(error: BaseException) -> BaseException:
    """The client wraps whatever fails during a file's upload in a `RuntimeError` that names only the file."""
    while type(error) is RuntimeError and error.__cause__ is not None:
        error = error.__cause__
    return error


def status_of(error: BaseException) -> int | None:
    error = underlying(error)
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def may_pass(error: BaseException) -> bool:
    """Whether the same request could succeed a little later."""
    if (status := status_of(error)) is not None:
        return status >= 500 or status in (408, 429)
    error = underlying(error)
    return not isinstance(error, ValueError) or isinstance(error, json.JSONDecodeError)  # A proxy's error page.


def requested_wait(error: BaseException) -> float:
    """The seconds that the Hub asks for before the next request, in `Retry-After` or its own rate limit header."""
    error = underlying(error)
    if not (isinstance(error, HfHubHTTPError) and may_pass(error)):
        return 0
    retry_after = error.response.headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    if date := email.utils.parsedate_tz(retry_after):
        return max(email.utils.mktime_tz(date) - time.time(), 0)
    rate_limit = parse_ratelimit_headers(error.response.headers)
    return rate_limit.reset_in_seconds if rate_limit and rate_limit.remaining == 0 else 0


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Fail requests that would otherwise wait for ever. This limits silence, not the length of an upload.

    The library replaces its client after a connection error, so the limit goes into the factory. That stays, around
    the user's own factory, and does nothing outside this context.
    """
    factory = _http._GLOBAL_CLIENT_FACTORY  # There is a public setter, but no getter.
    if not isinstance(factory, _LimitedClients):
        set_client_factory(_LimitedClients(factory))
    _time_limits.append(seconds)
    try:
        yield
    finally:
        _time_limits.remove(seconds)


@dataclass
class _LimitedClients:
    factory: Callable[[], Any]

    def __call__(self) -> Any:
        client = self.factory()
        client.event_hooks["request"].append(_apply_time_limit)
        return client


def _apply_time_limit(request: Any) -> None:
    if limit := max(_time_limits, default=None):
        request.extensions["timeout"] = {phase: wait or limit for phase, wait in request.extensions["timeout"].items()}

"""Requests to the service: timeouts, retries, and every fault as a coded error."""

import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from ckptforge.errors import ConversionError
from ckptforge.schemas.jobs import Problem
from ckptforge.version import __version__

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
_DEFAULT_URL = "http://127.0.0.1:8000"
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0


class Refusal(ConversionError):
    retry_after = 0.0


def retrying(attempt: Callable[[], T], seconds: float) -> T:
    """Repeat `attempt` while its faults are passing ones, starting no try later than `seconds` from now."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while True:
        try:
            return attempt()
        except ConversionError as error:
            left = deadline - time.monotonic()
            asked = error.retry_after if isinstance(error, Refusal) else 0.0
            if not error.retryable or left <= asked:
                raise
            time.sleep(min(left, max(asked, pause * random.uniform(0.5, 1))))
            pause = min(2 * pause, _LONGEST_PAUSE)


def id_segment(typed: str, kind: str) -> str:
    """An id as it stands in a path."""
    text = typed.strip()
    if not text.strip(".") or "/" in text:  # either would name another route
        raise ConversionError("not_found", f"{text!r} is not a {kind}'s id.")
    return quote(text, errors="replace")


class Connection:
    def __init__(
        self,
        url: str | None,
        api_key: str | None,
        timeout: float,
        retry_seconds: float,
        transport: httpx.BaseTransport | None,
    ) -> None:
        self.url = _checked_url(url or os.environ.get("CKPTFORGE_URL") or _DEFAULT_URL)
        self.timeout, self.retry_seconds, self._transport = timeout, retry_seconds, transport
        key = (os.environ.get("CKPTFORGE_API_KEY", "") if api_key is None else api_key).lstrip("\ufeff").strip()
        if not re.fullmatch("[ -~]*", key):
            raise ConversionError("invalid_setting", "The API key holds a character that a header cannot carry.")
        self._credentials = {"Authorization": f"Bearer {key}"} if key else {}

    @cached_property
    def _http(self) -> httpx.Client:
        return httpx.Client(
            headers={"User-Agent": f"ckptforge/{__version__}"},
            timeout=self.timeout,
            transport=self._transport,
            mounts={"all://127.0.0.1": None, "all://localhost": None},  # a proxy's loopback is not this machine's
        )

    def __getstate__(self) -> dict[str, Any]:
        """Launchers pickle callbacks for the processes that they start, and each opens its own sockets."""
        return {name: value for name, value in vars(self).items() if name != "_http"}

    def close(self) -> None:
        if http := vars(self).pop("_http", None):
            http.close()

    def call(self, model: type[M], method: str, path: str, *, patience: float | None = None, **options: Any) -> M:
        """Only for requests that are safe to repeat. `patience` stands in for `retry_seconds`."""
        options["headers"] = {**options.get("headers", {}), **self._credentials}

        def attempt() -> M:
            with _coded(self.url):
                reply = self._http.request(method, self.url + path, **options)
            if not reply.is_success:
                raise _refusal(reply, self.url)
            try:
                return model.model_validate_json(reply.content)
            except ValidationError:
                message = f"The reply from {self.url} is not understood. Check the URL, or upgrade ckptforge."
                raise ConversionError("unexpected_reply", message) from None

        return retrying(attempt, self.retry_seconds if patience is None else patience)

    @contextmanager
    def stream(self, path: str, offset: int) -> Iterator[httpx.Response]:
        """One try at a file's bytes, from `offset` on if the server is willing."""
        headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={offset}-"} if offset else {})}
        where = self.url
        with _coded(where):
            request = self._http.build_request("GET", self.url + path, headers=headers | self._credentials)
            reply = self._http.send(request, stream=True)
        if reply.next_request:
            reply.close()
            presigned = reply.next_request.url
            where = f"{presigned.scheme}://{presigned.netloc.decode()}"  # the rest of it is a secret
            with _coded(where):  # a new request, so that the API key stays with the service
                reply = self._http.send(self._http.build_request("GET", presigned, headers=headers), stream=True)
        with _coded(where), closing(reply):
            if not reply.is_success:
                reply.read()
                raise _refusal(reply, where)
            yield reply


def _checked_url(text: str) -> str:
    try:
        url = httpx.URL(text.strip().partition("/#/")[0])  # as the dashboard's address bar has it
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or url.fragment:
        message = "The service's URL must look like http://host:8000, with no password or query."
        raise ConversionError("invalid_setting", f"{message} A key goes in CKPTFORGE_API_KEY.")
    return str(url).rstrip("/")


@contextmanager
def _coded(where: str) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        # Only these two are sure not to quote a header or a signed URL.
        reason = error if isinstance(error, httpx.NetworkError | httpx.TimeoutException) else ""
        message = f"Could not reach {where}: {str(reason) or type(error).__name__}. Check the URL, and that it is up."
        raise ConversionError("unavailable", message, retryable=True) from None


def _refusal(reply: httpx.Response, where: str) -> Refusal:
    try:
        problem = Problem.model_validate_json(reply.content)
        advice = " This client reads CKPTFORGE_API_KEY." if problem.code == "unauthorized" else ""
        refusal = Refusal(problem.code, problem.detail + advice, problem.retryable)
    except ValidationError:  # from a proxy, a store, or another program on that port
        passing = reply.status_code in _PASSING_STATUSES
        message = f"{where} answered with status {reply.status_code}. Check that this is the right address."
        refusal = Refusal("unavailable" if passing else "unexpected_reply", message, passing)
    if re.fullmatch("[0-9]{1,6}", seconds := reply.headers.get("retry-after", "")):
        refusal.retry_after = float(seconds)
    return refusal

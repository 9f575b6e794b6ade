"""The client."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime
from typing import Any, Self
from uuid import uuid4

import httpx

from ckptforge.client import outputs
from ckptforge.client.batches import Batch, batch_path, fetch_batch
from ckptforge.client.connection import Connection
from ckptforge.client.jobs import Job, fetch_job, job_path
from ckptforge.errors import ConversionError
from ckptforge.recipe import Recipe
from ckptforge.recipe.request import JobRequest
from ckptforge.recipe.validation import validate
from ckptforge.schemas.jobs import Device, Order, Page
from ckptforge.schemas.outputs import Pruning
from ckptforge.schemas.progress import Status
from ckptforge.storage import locations

Labels = Mapping[str, str | bool | int | float]
RecipeLike = Recipe | Mapping[str, Any] | str
_PAGE = 100


class Client:
    """`url` and `api_key` default to CKPTFORGE_URL and CKPTFORGE_API_KEY.

    `timeout` bounds each silence on the network. A call that meets a passing fault is repeated for `retry_seconds`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 30,
        retry_seconds: float = 10,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._connection = Connection(url, api_key, timeout, retry_seconds, transport)

    @property
    def url(self) -> str:
        return self._connection.url

    def submit(
        self,
        recipe: RecipeLike,
        *,
        dry_run: bool = False,
        device: Device = "auto",
        timeout_seconds: float | None = None,
        metadata: Labels | None = None,
        webhook_url: str | None = None,
        temporary_copy: str | None = None,
        idempotency_key: str | None = None,
    ) -> Job:
        """Queue a conversion, with relative paths made absolute. However often it is retried, it makes one job."""
        sent = _submission(
            recipe,
            idempotency_key,
            dry_run=dry_run,
            device=device,
            timeout_seconds=timeout_seconds,
            metadata=metadata,
            webhook_url=webhook_url,
            temporary_copy=temporary_copy and locations.normalize(temporary_copy),
        )
        return fetch_job(self._connection, "POST", "/v1/jobs", **sent)

    def submit_batch(
        self,
        recipe: RecipeLike,
        *,
        dry_run: bool = False,
        device: Device = "auto",
        timeout_seconds: float | None = None,
        metadata: Labels | None = None,
        webhook_url: str | None = None,
        idempotency_key: str | None = None,
    ) -> Batch:
        """Queue a job for each checkpoint of a run. The source says `checkpoint: all`, and the output holds {step}."""
        sent = _submission(
            recipe,
            idempotency_key,
            dry_run=dry_run,
            device=device,
            timeout_seconds=timeout_seconds,
            metadata=metadata,
            webhook_url=webhook_url,
        )
        return fetch_batch(self._connection, "POST", "/v1/batches", **sent)

    def job(self, job_id: str) -> Job:
        return fetch_job(self._connection, "GET", job_path(job_id))

    def batch(self, batch_id: str) -> Batch:
        return fetch_batch(self._connection, "GET", batch_path(batch_id))

    def jobs(
        self,
        status: Status | Iterable[Status] = (),
        *,
        metadata: Labels | None = None,
        search: str | None = None,
        owner: str | None = None,
        source: str | os.PathLike[str] | None = None,
        output: str | os.PathLike[str] | None = None,
        created_after: date | str | None = None,
        created_before: date | str | None = None,
        batch: str | None = None,
        run: str | None = None,
        order: Order | None = None,
        limit: int | None = None,
        abridged: bool = False,
    ) -> Iterator[Job]:
        """Those that pass every filter, fetched a page at a time. `abridged` cuts each result's `sources` short."""
        given = {
            "q": search,
            "owner": owner,
            "source": source and locations.normalize_start(os.fspath(source)),
            "output": output and locations.normalize_start(os.fspath(output)),
            "created_after": _zoned(created_after),
            "created_before": _zoned(created_before),
            "batch": batch,
            "run": run,
            "order": order,
            "results": not abridged,
        }
        query: dict[str, Any] = {name: value for name, value in given.items() if value}
        query |= {f"metadata.{key}": value for key, value in (metadata or {}).items()}
        query["status"] = [status] if isinstance(status, str) else list(status)
        left = math.inf if limit is None else limit
        while left > 0:
            page = self._connection.call(Page[Job], "GET", "/v1/jobs", params={**query, "limit": min(left, _PAGE)})
            for job in page.data:
                job._connection = self._connection
                yield job
            if not (page.has_more and page.data):
                return
            left, query["after"] = left - len(page.data), page.data[-1].id

    def prune(
        self,
        run: str | None = None,
        *,
        keep_last: int,
        batch: str | None = None,
        owner: str | None = None,
        dry_run: bool = False,
    ) -> Pruning:
        """Keep the outputs of a run's last steps, and delete the earlier ones. See `skipped` for those that stay."""
        return outputs.prune(self._connection, run=run, batch=batch, keep_last=keep_last, owner=owner, dry_run=dry_run)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self.url!r})"


def _zoned(moment: date | str | None) -> date | str | None:
    """To Python, a datetime without a zone is local time. To the service it would be UTC."""
    return moment.astimezone().isoformat() if isinstance(moment, datetime) else moment


def _submission(recipe: RecipeLike, idempotency_key: str | None, **fields: Any) -> dict[str, Any]:
    """The body and the headers."""
    key = idempotency_key or uuid4().hex
    if not (key.isascii() and key.isprintable() and key == key.strip()):
        raise ConversionError("invalid_request", "An idempotency key is printable ASCII, with no space at an end.")
    request = {**fields, "recipe": Recipe.parse(recipe).absolute(), "metadata": dict(fields["metadata"] or {})}
    return {"json": validate(JobRequest, request).model_dump(mode="json"), "headers": {"Idempotency-Key": key}}

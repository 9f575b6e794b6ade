"""The routes for jobs and recipes."""

import asyncio
import re
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from ckptforge.api.access import Caller, authenticate
from ckptforge.api.bodies import polled, read_body, takes
from ckptforge.api.problems import documented
from ckptforge.api.service import Service, TheService
from ckptforge.errors import ConversionError
from ckptforge.ledger.database import LedgerUnavailable
from ckptforge.recipe import Recipe
from ckptforge.recipe.documents import parse_document
from ckptforge.recipe.request import JobRequest
from ckptforge.recipe.validation import validate
from ckptforge.schemas.jobs import Event, Job, Page
from ckptforge.schemas.messages import did_you_mean
from ckptforge.schemas.progress import Status

router = APIRouter(
    prefix="/v1", tags=["jobs"], dependencies=[Depends(authenticate)], responses=documented(401, 403, 422, 503)
)

_LONGEST_WAIT = 60
_MOST_FILTERS = 8
_LIST_PARAMETERS = ("status", "after", "limit", "results")
_UNCHANGED: dict[int | str, dict[str, Any]] = {304: {"description": "The ETag in If-None-Match is current."}}
_SUBMITTED: dict[int | str, dict[str, Any]] = {
    200: {"model": Job, "description": "The job that this Idempotency-Key made before."},
    **documented(429),
}
Prefer = Annotated[str, Header(description=f"`wait=N` holds the reply until the job ends, for N ≤ {_LONGEST_WAIT} s.")]
IdempotencyKey = Annotated[
    str | None, Header(max_length=255, description="A repeat gives the same job, for as long as that job is kept.")
]


@router.post(
    "/jobs",
    status_code=202,
    response_model=Job,
    responses=_SUBMITTED | documented(413),
    openapi_extra=takes("JobRequest"),
)
async def submit_job(
    request: Request, service: TheService, caller: Caller, idempotency_key: IdempotencyKey = None, prefer: Prefer = ""
) -> Response:
    """Queue a conversion. Once this has answered, the job ends exactly once, with a whole output or none."""
    body = await read_body(request)
    job, created = await run_in_threadpool(lambda: service.submit(_job_request(body), caller, idempotency_key))
    return _accepted(await _waited_for(request, service, job, prefer), created)


def _job_request(body: bytes) -> JobRequest:
    document = parse_document(body)
    if isinstance(document, dict) and "source" in document and "recipe" not in document:
        raise ConversionError("invalid_recipe", 'The recipe goes under a key of its own: {"recipe": {"source": ...}}.')
    return validate(JobRequest, document)


def _accepted(job: Job, created: bool) -> Response:
    return Response(
        job.model_dump_json(), 202 if created else 200, {"Location": f"/v1/jobs/{job.id}"}, "application/json"
    )


async def _waited_for(request: Request, service: Service, job: Job, prefer: str) -> Job:
    wanted = re.search(r'(?i)\bwait\s*=\s*"?(\d{1,9})', prefer)
    started = time.monotonic()
    seconds = min(int(wanted[1]), _LONGEST_WAIT) if wanted else 0
    while not job.finished and (waited := time.monotonic() - started) < seconds:
        await asyncio.sleep(min(0.25, 0.02 + waited / 50))
        if await request.is_disconnected():
            break
        try:
            job = await run_in_threadpool(service.ledger.requests.get, job.id)
        except LedgerUnavailable:
            break  # the job was accepted, and an error would say otherwise
    return job


@router.get("/jobs", response_model=Page[Job], responses=_UNCHANGED | documented(404))
def list_jobs(
    request: Request,
    service: TheService,
    status: Annotated[list[Status] | None, Query(description="May be repeated.")] = None,
    after: Annotated[str | None, Query(description="The last id of the page before.")] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 20,
    results: Annotated[bool, Query(description="false leaves `result` null, for a lighter reply.")] = True,
) -> Response:
    """Newest first. `metadata.KEY=VALUE` keeps the jobs with that label."""
    given = request.query_params
    metadata = {name.removeprefix("metadata."): value for name, value in given.items() if name.startswith("metadata.")}
    for name in given:
        if name not in _LIST_PARAMETERS and not name.startswith("metadata."):
            raise ConversionError(
                "invalid_request", f"Unknown parameter {name!r}.{did_you_mean(name, _LIST_PARAMETERS)}"
            )
    if len(metadata) > _MOST_FILTERS:
        raise ConversionError("invalid_request", f"A list takes {_MOST_FILTERS} metadata filters at most.")
    return polled(request, service.ledger.requests.page(status or [], metadata, after, limit, results))


@router.get("/jobs/{job_id}", response_model=Job, responses=_UNCHANGED | documented(404))
async def get_job(job_id: str, request: Request, service: TheService, prefer: Prefer = "") -> Response:
    job = await run_in_threadpool(service.ledger.requests.get, job_id)
    return polled(request, await _waited_for(request, service, job, prefer))


@router.post("/jobs/{job_id}/cancel", responses=documented(404))
def cancel_job(job_id: str, service: TheService) -> Job:
    """Safe to repeat. A job that has already published its output still succeeds."""
    return service.ledger.requests.cancel(job_id)


@router.post("/jobs/{job_id}/retry", status_code=202, response_model=Job, responses=_SUBMITTED | documented(404, 409))
def retry_job(job_id: str, service: TheService, caller: Caller, idempotency_key: IdempotencyKey = None) -> Response:
    """Make a new job from a finished one's request."""
    if not service.ledger.requests.get(job_id).finished:
        raise ConversionError("not_finished", f"{job_id} has not ended. Cancel it first.")
    request = validate(JobRequest, service.ledger.requests.request_of(job_id))
    return _accepted(*service.submit(request, caller, idempotency_key, retry_of=job_id))


@router.get("/jobs/{job_id}/events", response_model=Page[Event], responses=_UNCHANGED | documented(404))
def list_events(
    job_id: str,
    request: Request,
    service: TheService,
    after: Annotated[int, Query(ge=0, lt=2**31, description="The last number already seen.")] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """The job's numbered log, oldest first."""
    return polled(request, service.ledger.requests.events(job_id, after, limit))


@router.post("/recipes/check", responses=documented(413), openapi_extra=takes("Recipe"))
async def check_recipe(request: Request) -> dict[str, Any]:
    """Give a JSON or YAML recipe back as JSON, or say what is wrong with it. No checkpoint is opened."""
    recipe = await run_in_threadpool(Recipe.parse, await read_body(request))
    return recipe.model_dump(mode="json", exclude_unset=True)

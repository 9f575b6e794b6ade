"""The routes for jobs and recipes."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from ckptforge.api.access import TheCaller, TheJob, TheJobId, authenticate
from ckptforge.api.bodies import (
    UNCHANGED,
    IdempotencyKey,
    accepted,
    job_request,
    polled,
    read_body,
    refuse_options,
    takes,
)
from ckptforge.api.problems import documented
from ckptforge.api.service import Service, TheService
from ckptforge.api.submitting import submit
from ckptforge.api.waiting import Prefer, seconds_to_wait, within
from ckptforge.errors import ConversionError
from ckptforge.ledger.database import LedgerUnavailable
from ckptforge.recipe import Recipe
from ckptforge.recipe.request import JobRequest
from ckptforge.recipe.validation import validate
from ckptforge.schemas.jobs import Event, Job, Page, Shard

router = APIRouter(
    prefix="/v1", tags=["jobs"], dependencies=[Depends(authenticate)], responses=documented(401, 403, 422, 503)
)

_SUBMITTED: dict[int | str, dict[str, Any]] = {
    200: {"model": Job, "description": "The job that this Idempotency-Key made before."},
    **documented(429),
}


@router.post(
    "/jobs",
    status_code=202,
    response_model=Job,
    responses=_SUBMITTED | documented(413),
    openapi_extra=takes("JobRequest"),
)
async def submit_job(
    request: Request,
    service: TheService,
    caller: TheCaller,
    idempotency_key: IdempotencyKey = None,
    prefer: Prefer = "",
) -> Response:
    """Queue a conversion. Once this has answered, the job ends exactly once, with a whole output or none."""
    body = await read_body(request)
    job, created = await run_in_threadpool(lambda: submit(service, caller, job_request(body), idempotency_key))
    return _accepted(await _waited_for(request, service, job, prefer), created)


def _accepted(job: Job, created: bool) -> Response:
    return accepted(job, f"/v1/jobs/{job.id}", created)


async def _waited_for(request: Request, service: Service, job: Job, prefer: str) -> Job:
    if job.finished or not (seconds := seconds_to_wait(prefer)):
        return job
    if ended := await within(seconds, request, lambda: service.watcher.ended(job.id)):
        return ended
    with suppress(LedgerUnavailable):  # the job was accepted, and an error would say otherwise
        return await run_in_threadpool(service.ledger.requests.get, job.id)
    return job


@router.get("/jobs/{job_id}", response_model=Job, responses=UNCHANGED | documented(404))
async def get_job(job: TheJob, request: Request, service: TheService, prefer: Prefer = "") -> Response:
    return polled(request, await _waited_for(request, service, job, prefer))


@router.post("/jobs/{job_id}/cancel", responses=documented(404))
def cancel_job(job: TheJob, service: TheService) -> Job:
    """Safe to repeat. A job that has already published its output still succeeds."""
    return service.ledger.requests.cancel(job.id)


@router.post(
    "/jobs/{job_id}/retry",
    status_code=202,
    response_model=Job,
    dependencies=[Depends(refuse_options)],
    responses=_SUBMITTED | documented(404, 409),
)
def retry_job(job: TheJob, service: TheService, caller: TheCaller, idempotency_key: IdempotencyKey = None) -> Response:
    """Make a new job from a finished one's request."""
    if not job.finished:
        raise ConversionError("not_finished", f"{job.id} has not ended. Cancel it first.")
    request = validate(JobRequest, service.ledger.requests.request_of(job.id))
    return _accepted(*submit(service, caller, request, idempotency_key, retry_of=job.id))


@router.get("/jobs/{job_id}/events", response_model=Page[Event], responses=UNCHANGED | documented(404))
def list_events(
    found: TheJobId,
    request: Request,
    service: TheService,
    after: Annotated[int, Query(ge=0, lt=2**31, description="The last number already seen.")] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """The job's numbered log, oldest first."""
    return polled(request, service.ledger.requests.events(found, after, limit))


@router.get("/jobs/{job_id}/shards", response_model=Page[Shard], responses=UNCHANGED | documented(404))
def list_shards(found: TheJobId, request: Request, service: TheService) -> Response:
    """Who writes which file, all on one page. It is empty unless the job is shared out."""
    return polled(request, service.ledger.requests.shards(found))


@router.post("/recipes/check", responses=documented(413), openapi_extra=takes("Recipe"))
async def check_recipe(request: Request) -> dict[str, Any]:
    """Give a JSON or YAML recipe back as JSON, or say what is wrong with it. No checkpoint is opened."""
    recipe = await run_in_threadpool(Recipe.parse, await read_body(request))
    return recipe.model_dump(mode="json", exclude_unset=True)

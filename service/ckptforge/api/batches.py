"""The routes for batches."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from ckptforge.api import submitting
from ckptforge.api.access import TheCaller, authenticate
from ckptforge.api.bodies import UNCHANGED, IdempotencyKey, accepted, job_request, polled, read_body, takes
from ckptforge.api.listing import RESULTS_HELP, wanted_results
from ckptforge.api.problems import documented
from ckptforge.api.service import Service, TheService
from ckptforge.api.waiting import Prefer, seconds_to_wait, within
from ckptforge.ledger.database import LedgerUnavailable
from ckptforge.schemas.jobs import Batch

router = APIRouter(
    prefix="/v1/batches",
    tags=["batches"],
    dependencies=[Depends(authenticate)],
    responses=documented(401, 403, 422, 503),
)


def _callers_batch(batch_id: str, service: TheService, caller: TheCaller) -> str:
    service.ledger.batches.require(batch_id, caller.only_owner)
    return batch_id


_TheBatch = Annotated[str, Depends(_callers_batch)]


@router.post(
    "",
    status_code=202,
    response_model=Batch,
    responses={200: {"model": Batch, "description": "What this Idempotency-Key made before."}, **documented(413, 429)},
    openapi_extra=takes("JobRequest"),
)
async def submit_batch(
    request: Request,
    service: TheService,
    caller: TheCaller,
    idempotency_key: IdempotencyKey = None,
    prefer: Prefer = "",
) -> Response:
    """Queue a job for each checkpoint of a run. The source says `checkpoint: all`, and the output holds `{step}`."""
    body = await read_body(request)
    batch_id, created = await run_in_threadpool(
        lambda: submitting.submit_batch(service, caller, job_request(body), idempotency_key)
    )
    await _wait(request, service, batch_id, prefer)
    return accepted(await run_in_threadpool(service.ledger.batches.get, batch_id), f"/v1/batches/{batch_id}", created)


@router.get("/{batch_id}", response_model=Batch, responses=UNCHANGED | documented(404))
async def get_batch(
    found: _TheBatch,
    request: Request,
    service: TheService,
    results: Annotated[bool | None, Query(description=RESULTS_HELP)] = None,
    prefer: Prefer = "",
) -> Response:
    """Its jobs in step order, and how many have each status."""
    await _wait(request, service, found, prefer)
    return await run_in_threadpool(lambda: polled(request, service.ledger.batches.get(found, wanted_results(results))))


@router.post("/{batch_id}/cancel", responses=documented(404))
def cancel_batch(found: _TheBatch, service: TheService) -> Batch:
    """Cancels the jobs that have not ended. Safe to repeat."""
    service.ledger.batches.cancel(found)
    return service.ledger.batches.get(found)


async def _wait(request: Request, service: Service, batch_id: str, prefer: str) -> None:
    async def all_ended() -> None:
        with suppress(LedgerUnavailable):
            while left := await run_in_threadpool(service.ledger.batches.unfinished, batch_id):
                await service.watcher.ended(left[-1])

    if seconds := seconds_to_wait(prefer):
        await within(seconds, request, all_ended)

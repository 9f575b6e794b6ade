"""The routes for an output after its job: whether it is still there, and deleting it."""

from fastapi import APIRouter, Depends, Request
from fastapi.concurrency import run_in_threadpool

from ckptforge.api.access import TheCaller, TheJob, authenticate
from ckptforge.api.bodies import fields_in, read_body, refuse_options, takes
from ckptforge.api.problems import documented
from ckptforge.api.pruning import prune
from ckptforge.api.service import TheService
from ckptforge.api.stored import StoredOutput
from ckptforge.schemas.outputs import OutputStatus, PruneRequest, Pruning

router = APIRouter(
    prefix="/v1", tags=["outputs"], dependencies=[Depends(authenticate)], responses=documented(401, 403, 422, 503)
)


@router.get("/jobs/{job_id}/output", responses=documented(404, 409))
def get_output(job: TheJob, service: TheService, caller: TheCaller) -> OutputStatus:
    """Whether the job's output is still in its place. The store is asked; large files are not read."""
    return StoredOutput(service, caller, job).status()


@router.delete("/jobs/{job_id}/output", dependencies=[Depends(refuse_options)], responses=documented(404, 409, 410))
def delete_output(job: TheJob, service: TheService, caller: TheCaller) -> OutputStatus:
    """Delete the files that the job wrote, if they are still its own. Safe to repeat. The job stays."""
    return StoredOutput(service, caller, job).delete()


@router.post("/outputs/prune", responses=documented(404, 413), openapi_extra=takes("PruneRequest"))
async def prune_outputs(request: Request, service: TheService, caller: TheCaller) -> Pruning:
    """Keep the outputs of a run's last steps, and delete the earlier ones. Safe to repeat."""
    body = await read_body(request)
    return await run_in_threadpool(lambda: prune(service, caller, fields_in(body, PruneRequest)))

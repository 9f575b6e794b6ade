"""Putting jobs into a ledger, and running them, without a worker."""

from uuid import uuid4

from ckptforge.ledger.leases import Ending
from ckptforge.ledger.requests import NewJob
from ckptforge.ledger.workers import Identity
from ckptforge.publication.marker import Fence
from ckptforge.recipe import Recipe
from ckptforge.recipe.request import JobRequest
from ckptforge.storage.roots import NamedKey

CPU_WORKER = Identity("cpu-worker", "host", "cpu", "x86_64")
GPU_WORKER = Identity("gpu-worker", "host", "cuda:1", "a GPU")


def add_job(ledger, output=None, key=None, owner=None, **fields):
    request = JobRequest.model_validate({"recipe": {"source": "/in", "output": {"uri": output}}, **fields})
    job_id = f"job_{uuid4().hex}"
    recipe = Recipe.parse({"source": "/in", "output": output or f"/out/{job_id}"})
    return ledger.requests.submit(NewJob(job_id, request, recipe, 60, key, key=owner and NamedKey(owner)))[0].id


def run_next_job(ledger, settings):
    from ckptforge_workers.engine.conversion import RunOptions, plan, prepare
    from tests.support.crew import convert_unshared

    lease = ledger.leases.claim(CPU_WORKER)
    recipe = Recipe.parse(lease.recipe)
    options = RunOptions(2**24, "cpu", settings.storage(lease.key), fence=Fence(lease.job_id, lease.claim))
    outcome = plan(prepare(recipe, options)) if lease.dry_run else convert_unshared(recipe, options)
    ledger.leases.release(lease, Ending(outcome.model_dump(mode="json")))

"""Putting jobs into a ledger, and running them, without a worker."""

from uuid import uuid4

from ckptforge.jobs import JobRequest
from ckptforge.ledger.leases import Ending
from ckptforge.ledger.requests import NewJob
from ckptforge.ledger.roster import Identity
from ckptforge.publication.marker import Authority
from ckptforge.recipe import Recipe

CPU_WORKER = Identity("cpu-worker", "host", "cpu", "x86_64")
GPU_WORKER = Identity("gpu-worker", "host", "cuda:1", "a GPU")


def add_job(ledger, output=None, key=None, **fields):
    request = JobRequest.model_validate({"recipe": {"source": "/in", "output": {"uri": output}}, **fields})
    job_id = f"job_{uuid4().hex}"
    recipe = Recipe.parse({"source": "/in", "output": output or f"/out/{job_id}"})
    return ledger.requests.submit(NewJob(job_id, request, recipe, 60, key))[0].id


def run_next_job(ledger, settings):
    from ckptforge_workers.engine.conversion import Conditions, Conversion

    lease = ledger.leases.claim(CPU_WORKER)
    conditions = Conditions(2**24, "cpu", settings.storage(), authority=Authority(lease.job_id, lease.claim))
    conversion = Conversion(Recipe.parse(lease.recipe), conditions)
    outcome = conversion.plan() if lease.dry_run else conversion.run()
    ledger.leases.release(lease, Ending(outcome.model_dump(mode="json")))

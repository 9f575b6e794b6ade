"""What the routes work with."""

from typing import Annotated

from fastapi import Depends, Request

from ckptforge.api.callers import Caller
from ckptforge.api.keyring import Keyring
from ckptforge.api.watcher import Watcher
from ckptforge.ledger import Ledger
from ckptforge.ledger.records import no_such_job
from ckptforge.scheduling.broker import Broker
from ckptforge.schemas.jobs import Job
from ckptforge.settings import Settings
from ckptforge.storage import Storage


class Service:
    def __init__(self, settings: Settings, ledger: Ledger, broker: Broker) -> None:
        self.settings, self.ledger, self.broker = settings, ledger, broker
        self.keyring = Keyring(settings)
        self.watcher = Watcher(ledger.requests)
        self.link_secret = ledger.secret("links")

    def job(self, caller: Caller, job_id: str) -> Job:
        """The one way for a route to fetch a job. Another key's is answered as one that does not exist."""
        job = self.ledger.requests.get(job_id)
        if not caller.sees(job.owner):
            raise no_such_job(job_id)
        return job

    def require_job(self, caller: Caller, job_id: str) -> None:
        if not caller.sees(self.ledger.requests.owner_of(job_id)):
            raise no_such_job(job_id)

    def storage(self, caller: Caller, job: Job) -> Storage:
        """The one way for a route to reach a job's output: with the caller's roots, or for an admin the job's own."""
        return self.settings.storage(caller.key if caller.only_owner else self.ledger.requests.key_of(job.id))


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]

"""What the routes work with."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from ckptforge.errors import ConversionError
from ckptforge.ledger import Ledger
from ckptforge.ledger.requests import NewJob
from ckptforge.recipe import Recipe
from ckptforge.recipe.request import JobRequest
from ckptforge.scheduling.broker import Broker
from ckptforge.schemas.jobs import Job
from ckptforge.settings import Settings
from ckptforge.storage import copies, locations
from ckptforge.webhooks.addresses import AddressPolicy


@dataclass(frozen=True)
class Service:
    settings: Settings
    ledger: Ledger
    broker: Broker

    def submit(
        self, request: JobRequest, caller: str, key: str | None, retry_of: str | None = None
    ) -> tuple[Job, bool]:
        """The job, and whether this call made it."""
        job_id = f"job_{secrets.token_hex(10)}"
        if request.webhook_url is not None:
            self._check_webhook(request.webhook_url)
        scoped_key = hashlib.sha256(f"{caller}:{key.strip(chr(34))}".encode()).hexdigest() if key else None
        timeout = request.timeout_seconds or self.settings.timeout_seconds
        recipe = self._resolved(request.recipe, job_id)
        if request.temporary_copy:
            request = request.model_copy(update={"temporary_copy": _own_copy(request.temporary_copy, recipe)})
        new = NewJob(job_id, request, recipe, timeout, scoped_key, retry_of)
        job, created = self.ledger.requests.submit(new)
        if created:
            self.broker.notify(job.device)
        return job, created

    def _resolved(self, recipe: Recipe, job_id: str) -> Recipe:
        """Refuses at once what lies outside the roots. The worker checks again, on every file that it finds."""
        uri = (recipe.output.uri or locations.join(self.settings.outputs, "{job_id}")).replace("{job_id}", job_id)
        recipe = recipe.model_copy(update={"output": recipe.output.model_copy(update={"uri": uri})}).absolute()
        for location in recipe.inputs():
            self.settings.readable().require(location)
        self.settings.writable().require(locations.normalize(uri))
        return Recipe.parse(recipe.model_dump(mode="json"))  # some rules depend on where the output is

    def _check_webhook(self, url: str) -> None:
        if not self.settings.webhook_secret:
            message = "webhook_url: Webhooks are signed, and this service has no CKPTFORGE_WEBHOOK_SECRET."
            raise ConversionError("invalid_recipe", message)
        AddressPolicy(self.settings.webhook_hosts).parse(url)


def _own_copy(location: str, recipe: Recipe) -> str:
    uri = locations.normalize(location)
    is_read = any(locations.is_within(source, uri) for source in recipe.inputs())
    if not is_read or locations.is_within(locations.real(recipe.output.uri or ""), locations.real(uri)):
        message = "temporary_copy: It will be removed, so it must hold an input of the recipe, and not the output."
        raise ConversionError("invalid_recipe", message)
    copies.require_copy(uri)
    return uri


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]

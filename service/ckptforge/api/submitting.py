"""From a request to jobs in the ledger, with every location held to the caller's roots."""

import hashlib
import secrets
from dataclasses import replace

from ckptforge import limits
from ckptforge.api.callers import Caller
from ckptforge.api.service import Service
from ckptforge.errors import ConversionError
from ckptforge.ledger.batches import NewBatch
from ckptforge.ledger.requests import NewJob
from ckptforge.recipe import Recipe
from ckptforge.recipe.numbering import JOB_ID, one_for_each_save, wants_every_save, with_step_filled_in
from ckptforge.recipe.request import JobRequest
from ckptforge.recipe.validation import about_field, within_field
from ckptforge.schemas.jobs import Job
from ckptforge.settings import Settings
from ckptforge.storage import Storage, copies, locations
from ckptforge.webhooks.addresses import AddressPolicy


def submit(
    service: Service, caller: Caller, request: JobRequest, idempotency_key: str | None, retry_of: str | None = None
) -> tuple[Job, bool]:
    """The job, and whether this call made it."""
    recipe, key = request.recipe, _scoped(idempotency_key, caller)
    if key and (earlier := service.ledger.requests.made_by(key, request, retry_of)):  # its source may have gone since
        return earlier, False
    if request.dry_run and wants_every_save(recipe):  # the last checkpoint stands for the batch
        *_, recipe = _each_save(service.settings, caller, recipe).values()
    new = _new_job(service.settings, caller, request, recipe)
    new = replace(new, idempotency_key=key, retry_of=retry_of)
    job, created = service.ledger.requests.submit(new)
    if created:
        service.broker.notify(job.device)
    return job, created


def submit_batch(
    service: Service, caller: Caller, request: JobRequest, idempotency_key: str | None
) -> tuple[str, bool]:
    """The batch's id, and whether this call made it."""
    settings, key = service.settings, _scoped(idempotency_key, caller)
    if earlier := service.ledger.batches.made_by(key, request):  # the run may have grown since, or gone
        return earlier, False
    if request.temporary_copy:
        message = "temporary_copy: The first job to succeed would remove it, so a batch cannot have one."
        raise ConversionError("invalid_recipe", message)
    recipes = _each_save(settings, caller, request.recipe)
    limits.require_within(len(recipes), min(limits.BATCH_JOBS, settings.max_queued), "The number of checkpoints")
    jobs = [
        replace(_new_job(settings, caller, request.model_copy(update={"recipe": recipe}), recipe), step=step)
        for step, recipe in recipes.items()
    ]
    new = NewBatch(f"batch_{secrets.token_hex(10)}", request, jobs, key)
    batch_id = service.ledger.batches.submit(new)
    service.broker.notify(request.device)
    return batch_id, batch_id == new.id


def _each_save(settings: Settings, caller: Caller, recipe: Recipe) -> dict[int, Recipe]:
    whole = recipe.absolute()
    storage = _storage_to_read(settings, caller, whole)
    with within_field("recipe"):
        return one_for_each_save(whole, storage)


def _scoped(idempotency_key: str | None, caller: Caller) -> str | None:
    if not idempotency_key:
        return None
    return hashlib.sha256(f"{caller.identity}:{idempotency_key.strip(chr(34))}".encode()).hexdigest()


def _new_job(settings: Settings, caller: Caller, request: JobRequest, recipe: Recipe) -> NewJob:
    """It runs `recipe`. A repeat is compared with `request`, and a retry starts from that."""
    job_id = f"job_{secrets.token_hex(10)}"
    if request.webhook_url is not None:
        with about_field("webhook_url"):
            _check_webhook(settings, request.webhook_url)
    recipe = _resolved(settings, caller, recipe, job_id)
    if request.temporary_copy:
        request = request.model_copy(update={"temporary_copy": _own_copy(request.temporary_copy, recipe)})
    return NewJob(job_id, request, recipe, request.timeout_seconds or settings.timeout_seconds, key=caller.key)


def _resolved(settings: Settings, caller: Caller, recipe: Recipe, job_id: str) -> Recipe:
    """Refuses at once what lies outside the roots. The worker checks again, on every file that it finds."""
    uri = (recipe.output.uri or locations.join(settings.outputs_of(caller.key), JOB_ID)).replace(JOB_ID, job_id)
    recipe = recipe.model_copy(update={"output": recipe.output.model_copy(update={"uri": uri})}).absolute()
    storage = _storage_to_read(settings, caller, recipe)
    with within_field("recipe"):
        recipe = with_step_filled_in(recipe, storage).absolute()
    with about_field("recipe", "output", "uri"):
        settings.writable(caller.key).require(str(recipe.output.uri))
    with within_field("recipe"):
        return Recipe.parse(recipe.model_dump(mode="json"))  # some rules depend on where the output is


def _storage_to_read(settings: Settings, caller: Caller, recipe: Recipe) -> Storage:
    storage = settings.storage(caller.key)
    for path, location in recipe.inputs_by_field().items():
        with about_field("recipe", *path):
            storage.require_readable(location)
    return storage


def _check_webhook(settings: Settings, url: str) -> None:
    if not settings.webhook_secret:
        message = "Webhooks are signed, and this service has no CKPTFORGE_WEBHOOK_SECRET."
        raise ConversionError("invalid_recipe", message)
    AddressPolicy(settings.webhook_hosts).parse(url)


def _own_copy(location: str, recipe: Recipe) -> str:
    uri = locations.normalize(location)
    is_read = any(locations.is_within(source, uri) for source in recipe.inputs())
    if not is_read or locations.is_within(locations.real(recipe.output.uri or ""), locations.real(uri)):
        message = "temporary_copy: It will be removed, so it must hold an input of the recipe, and not the output."
        raise ConversionError("invalid_recipe", message)
    copies.require_copy(uri)
    return uri

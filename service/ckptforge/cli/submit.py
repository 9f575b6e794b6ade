"""`ckptforge submit`."""

from contextlib import nullcontext
from typing import Annotated, Any

from typer import Option

from ckptforge.cli import batches, recipes, remote
from ckptforge.cli.terminal import JsonFlag, note
from ckptforge.errors import ConversionError


@recipes.takes_recipe
def submit(
    arguments: dict[str, Any],
    dry_run: recipes.DryRun = False,
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="The kind of worker.")] = "auto",
    wait: remote.Wait = False,
    wait_seconds: remote.WaitSeconds = None,
    stage: Annotated[str | None, Option(metavar="s3://...", help="First upload the local inputs here.")] = None,
    metadata: remote.Labels = None,
    timeout_seconds: Annotated[float | None, Option(metavar="N", help="How long an attempt may run.")] = None,
    webhook_url: Annotated[str | None, Option(metavar="URL", help="Is sent a signed POST when the job ends.")] = None,
    idempotency_key: Annotated[str | None, Option(metavar="KEY", help="A repeat with it gives the same job.")] = None,
    url: remote.Url = None,
    as_json: JsonFlag = False,
) -> None:
    """Have the service convert a checkpoint, and print the job's id.

    With --checkpoint all it makes a batch, one job for each checkpoint of a run, and prints the batch's id.
    The API key, if the service needs one, is read from CKPTFORGE_API_KEY.

    \b
    ckptforge submit runs/exp7/checkpoint-500 s3://models/exp7 --dtype bf16 --wait
    ckptforge submit runs/exp7/checkpoint-500 --stage s3://scratch/staging --wait
    ckptforge submit runs/exp7 's3://models/exp7/{step}' --checkpoint all --wait
    ckptforge submit --recipe recipe.yaml --metadata run=exp7 --json
    """
    from ckptforge.recipe.numbering import wants_every_save

    waits = wait or dry_run or wait_seconds is not None  # a plan is of no use unseen
    with remote.connected(url, as_json) as client:
        recipe, staged = recipes.build_recipe(arguments), None
        request: dict[str, Any] = {
            "dry_run": dry_run,
            "device": device,
            "timeout_seconds": timeout_seconds,
            "metadata": remote.parse_labels(metadata),
            "webhook_url": webhook_url,
        }
        if wants_every_save(recipe):
            if stage:
                message = "--stage uploads one checkpoint, not `all`. Put the run where the workers can read it."
                raise ConversionError("invalid_setting", message)
            batch = client.submit_batch(recipe, **request, idempotency_key=idempotency_key)
            batches.show_submitted(batch, waits, wait_seconds, as_json)
            return
        if stage:
            from ckptforge.cli.staging import StagedInputs

            staged = StagedInputs(recipe, stage, idempotency_key)
            next(client.jobs(limit=1), None)  # a wrong URL or key should show before a long upload
            recipe, request["temporary_copy"] = staged.recipe, staged.temporary_copy
        with staged.uploaded() if staged else nullcontext():
            job = client.submit(recipe, **request, idempotency_key=idempotency_key)
        try:
            if waits:
                note(f"Submitted {job.id}.")
                job = remote.follow(job, wait_seconds)
            if staged and job.status == "succeeded":  # the service may lack the right, or this is a repeat's upload
                staged.remove()
        finally:
            if staged:
                staged.say_if_kept()
    if waits:
        remote.show_job(job, as_json)
    else:
        remote.show_new_job(job, as_json)

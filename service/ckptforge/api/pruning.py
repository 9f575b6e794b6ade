"""Keeping the outputs of a run's last steps."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ckptforge.api.callers import Caller
from ckptforge.api.service import Service
from ckptforge.api.stored import StoredOutput
from ckptforge.errors import ConversionError
from ckptforge.ledger.search import Filters
from ckptforge.publication.survey import Survey
from ckptforge.schemas.jobs import Job, JobError
from ckptforge.schemas.messages import listing
from ckptforge.schemas.outputs import OutputStatus, PruneRequest, Pruning
from ckptforge.schemas.training import Training

_PAGE = 200
Position = tuple[float, int]


def prune(service: Service, caller: Caller, request: PruneRequest) -> Pruning:
    """A step counts only while it has a whole output, so that `keep_last` models are really left."""
    result, whole_steps = Pruning(dry_run=request.dry_run), 0
    for step in _latest_first(_jobs_of(service, caller, request), partial(_stems_from_batch, service, caller)):
        outputs = [StoredOutput(service, caller, service.job(caller, job.id)) for job in step]
        found = [(output, _status(output)) for output in outputs]
        result.skipped += [status for _, status in found if status.error]
        there = [(output, status) for output, status in found if status.state not in ("gone", "replaced", "unknown")]
        if whole_steps < request.keep_last:
            result.kept += [status for _, status in there]
            whole_steps += any(status.state == "present" for _, status in there)
        else:
            for output, status in there:
                _delete(output, status, result)
    return result


def _status(output: StoredOutput) -> OutputStatus:
    try:
        return output.status()
    except ConversionError as error:
        return _skipped(output.status_as(Survey(output.target.uri, "unknown")), error)


def _skipped(status: OutputStatus, error: ConversionError) -> OutputStatus:
    why = JobError(code=error.code, message=error.message, retryable=error.retryable)
    return status.model_copy(update={"error": why})


def _delete(output: StoredOutput, status: OutputStatus, result: Pruning) -> None:
    try:
        if result.dry_run:
            output.check_deletion()
        result.deleted.append(status if result.dry_run else output.delete())
    except ConversionError as error:
        result.skipped.append(_skipped(status, error))


def _jobs_of(service: Service, caller: Caller, request: PruneRequest) -> list[Job]:
    filters = Filters(caller.only_owner, ["succeeded"], owner=request.owner, batch=request.batch, run=request.run)
    jobs = [job for job in _all(service, filters) if not job.dry_run]
    if not jobs:
        what = f"with the label `run` = {request.run!r}" if request.run else f"of the batch {request.batch!r}"
        raise ConversionError("not_found", f"No job {what} has written an output.")
    if len(owners := {job.owner or "an unnamed key" for job in jobs}) > 1:
        message = f"There are runs named {request.run} by {listing(sorted(owners))}. Say which with `owner`."
        hint = ' An unnamed key\'s is "".' if any(job.owner is None for job in jobs) else ""
        raise ConversionError("ambiguous_input", message + hint)
    return jobs


def _all(service: Service, filters: Filters) -> Iterator[Job]:
    after = None
    while True:
        page = service.ledger.search.page(filters, "newest", after, _PAGE, "none")
        yield from page.data
        if not page.has_more:
            return
        after = page.data[-1].id


def _stems_from_batch(service: Service, caller: Caller, job: Job) -> bool:
    try:
        while job.retry_of:
            job = service.job(caller, job.retry_of)
    except ConversionError as error:
        if error.code != "not_found":
            raise
    return job.batch is not None


def _latest_first(jobs: Sequence[Job], stems_from_batch: Callable[[Job], bool]) -> list[list[Job]]:
    """The jobs of each step. A retry of an early step is a new job, so their own order is the last resort."""
    steps: dict[Position, list[Job]] = defaultdict(list)
    for job, position in _positions(_without_best_and_final(jobs), stems_from_batch):
        steps[position].append(job)
    return [steps[position] for position in sorted(steps, reverse=True)]


def _without_best_and_final(jobs: Sequence[Job]) -> Sequence[Job]:
    """Beside a hook's output for each step, one under a name of its own is no part of the series, however old."""
    hooked = [job for job in jobs if job.recipe.get("training")]
    apart = {job.id for job in hooked if not _has_a_place_for_its_step(job)}
    return jobs if len(apart) == len(hooked) else [job for job in jobs if job.id not in apart]


def _has_a_place_for_its_step(job: Job) -> bool:
    uri = job.recipe["output"]["uri"]
    return job.step is not None and (job.id in uri or job.step in map(int, re.findall("[0-9]+", uri)))


def _positions(jobs: Sequence[Job], stems_from_batch: Callable[[Job], bool]) -> list[tuple[Job, Position]]:
    """A job that gets none, as a final model among numbered steps does, is left alone."""
    saves = _in_order_of_saves(jobs)
    steps_saved = [job.step for job, _ in saves if job.step is not None]
    if len(saves) == len(jobs) or steps_saved != sorted(steps_saved):  # the run went back, so steps are no order
        return saves
    numbered = [(job, (0.0, job.step)) for job in jobs if job.step is not None]
    # Beside jobs that were given their steps, one that only has a numbered source may be a release.
    given = [(job, position) for job, position in numbered if "step" in job.metadata or stems_from_batch(job)]
    return given or numbered or _in_order_of_submission(jobs)


def _in_order_of_submission(jobs: Sequence[Job]) -> list[tuple[Job, Position]]:
    """Refused where something tells of another order: a shell's `ckpt-*` has ckpt-500 after ckpt-1000."""
    advice = "Nothing was deleted. Delete the outputs one by one, and give later jobs a whole number as `step`."
    newer: dict[object, tuple[list[int], str]] = {}
    for job in jobs:
        if "step" in job.metadata:
            message = f"The label `step` of {job.id} is {job.metadata['step']!r}, which gives no order."
            raise ConversionError("ambiguous_input", f"{message} {advice}")
        adapters = [step["adapter"] for step in job.recipe["steps"] if step.get("adapter")]
        for role, place in enumerate((job.recipe["output"], job.recipe["source"], *adapters)):
            parts = re.split("([0-9]+)", place["uri"].replace(job.id, ""))
            series, numbers = (role, *parts[::2]), [int(part) for part in parts[1::2]]
            if series in newer and newer[series][0] < numbers:
                message = f"No job has a step, and {newer[series][1]} was submitted after {place['uri']}."
                raise ConversionError("ambiguous_input", f"{message} {advice}")
            newer[series] = numbers, place["uri"]
    return [(job, (0.0, -age)) for age, job in enumerate(jobs)]


def _in_order_of_saves(jobs: Sequence[Job]) -> list[tuple[Job, Position]]:
    """Those of a hook. A step that was saved twice stands where it was saved last."""
    saves = [(job, Training.model_validate(job.recipe["training"])) for job in jobs if job.recipe.get("training")]
    last_saved = {save.step: save.saved_at for _, save in sorted(saves, key=lambda pair: pair[1].saved_at)}
    positions = [(job, (last_saved[save.step].timestamp(), job.step or 0)) for job, save in saves]
    return sorted(positions, key=lambda pair: pair[1])

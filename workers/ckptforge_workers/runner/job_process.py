"""What runs in a job's own process. The fork server imports this module once, so that each job starts warm."""

import gc
import logging
import platform
import time
from functools import cache, partial
from importlib import import_module
from multiprocessing.connection import Connection

import torch

from ckptforge.errors import ConversionError
from ckptforge.ledger.leases import Ending
from ckptforge.logs import configure_logging, without_secrets
from ckptforge.publication.marker import Fence, Marker
from ckptforge.publication.recovery import recover
from ckptforge.publication.target import Target
from ckptforge.recipe import Recipe
from ckptforge.schemas.progress import Progress
from ckptforge.storage import s3  # noqa: F401 - loaded here for every job
from ckptforge.storage.s3_client import service_definitions
from ckptforge_workers.engine import sharing
from ckptforge_workers.engine.conversion import RunOptions, plan, prepare
from ckptforge_workers.engine.runtime import choose_device, coded_faults
from ckptforge_workers.runner.board import LedgerBoard
from ckptforge_workers.runner.protocol import MAY_PUBLISH, Assignment
from ckptforge_workers.steps.applying import load_steps
from ckptforge_workers.tensors.on_demand import CPU, exact_arithmetic
from ckptforge_workers.writers import gguf  # noqa: F401 - loaded here for every job

log = logging.getLogger(__name__)
_REPORT_SECONDS = 0.1


def probe_device(pipe: Connection, name: str) -> None:
    """In a process of its own, because CUDA does not work in a fork of one that has touched it."""
    try:
        device = choose_device(name)
        pipe.send((device, torch.cuda.get_device_name(device) if device != CPU else platform.machine()))
    except ConversionError as error:
        pipe.send(error)


def run_job(pipe: Connection, assignment: Assignment) -> None:
    configure_logging(assignment.settings.log_format)
    try:
        with coded_faults(), exact_arithmetic():
            ending = _convert(_Line(pipe), assignment)
    except ConversionError as error:
        if error.code == "internal_error":
            log.exception("Unexpected fault", extra={"job_id": assignment.lease.job_id})
            error.message = without_secrets(error.message)
        ending = Ending(error=ConversionError(error.code, error.message, error.retryable))
    pipe.send(ending)


def _convert(line: "_Line", assignment: Assignment) -> Ending:
    lease, settings = assignment.lease, assignment.settings
    fence = Fence(lease.job_id, lease.claim, line.require_lease)
    storage = settings.storage(lease.key, patient=True)
    device, board = assignment.worker.device, cache(partial(LedgerBoard, assignment))
    options = RunOptions(settings.memory_budget, device, storage, line.report, fence, settings.threads)
    if lease.dry_run:
        return Ending(plan(prepare(Recipe.parse(lease.recipe), options)).model_dump(mode="json"))
    earlier = board().blueprint() if lease.shift or lease.claim > 1 else None
    if lease.shift:
        if earlier:
            sharing.help_with(earlier, options, board())
        return Ending()
    target = Target(lease.recipe["output"]["uri"], storage)
    if lease.claim > 1 and (manifest := recover(target, fence, sparing=bool(earlier))):
        return Ending(manifest.model_dump(mode="json"), unclean=_may_hold_marker(target))
    recipe = Recipe.parse(lease.recipe)
    result = sharing.convert(recipe, options, settings.spread_bytes, board, earlier).model_dump(mode="json")
    storage.patience.end()
    return Ending(result, unclean=_may_hold_marker(target))


def _may_hold_marker(target: Target) -> bool:
    """Failing to remove the marker does not fail a job that has published."""
    try:
        return bool(Marker.find_all(target))
    except ConversionError:
        return True


class _Line:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._phase, self._reported = "", 0.0

    def report(self, progress: Progress) -> None:
        is_news = progress.phase != self._phase or progress.share_read == 1
        if is_news or time.monotonic() > self._reported + _REPORT_SECONDS:
            self._phase, self._reported = progress.phase, time.monotonic()
            self._pipe.send(progress)

    def require_lease(self) -> None:
        self._pipe.send(MAY_PUBLISH)
        self._pipe.recv()


for _module in ("boto3.s3.inject", "encodings.idna"):  # a job's first request to a bucket would load them
    import_module(_module)
service_definitions()
load_steps()
gc.freeze()  # the collector would otherwise touch, and so copy, every page that a job shares with the fork server

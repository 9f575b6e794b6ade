"""The routes for operators: workers, probes and metrics."""

from collections.abc import Iterator
from itertools import accumulate

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ckptforge.api.access import TheCaller, authenticate
from ckptforge.api.bodies import polled
from ckptforge.api.problems import documented
from ckptforge.api.service import TheService
from ckptforge.errors import ConversionError
from ckptforge.ledger import Ledger
from ckptforge.ledger.records import SECONDS_BUCKETS
from ckptforge.schemas.jobs import Workers
from ckptforge.version import __version__

router = APIRouter(tags=["operations"])
_guarded = APIRouter(dependencies=[Depends(authenticate)], responses=documented(401, 403, 503))

# The name in the ledger's totals, then the metric, its label and its help.
_COUNTERS = {
    "jobs": ("ckptforge_jobs", "status", "Jobs that have ended."),
    "failures": ("ckptforge_failures", "code", "Failed jobs."),
    "retries": ("ckptforge_retries", "code", "Attempts that failed and were followed by another."),
    "bytes": ("ckptforge_bytes", "direction", "Bytes that succeeded jobs read and wrote."),
    "webhooks": ("ckptforge_webhook_tries", "outcome", "Tries to deliver a webhook."),
}


@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok", "version": __version__}


@router.get("/readyz", responses=documented(503))
def is_ready(service: TheService) -> dict[str, str | int]:
    """Jobs are accepted, which takes only a ledger that can be written. Without the broker or a worker, they wait."""
    service.ledger.require_writable()
    workers = len(service.ledger.workers.show().data)
    return {"status": "ok", "broker": "ok" if service.broker.answers() else "unreachable", "workers": workers}


@_guarded.get("/v1/workers", response_model=Workers, responses={304: {"description": "Unchanged."}})
def list_workers(request: Request, service: TheService, caller: TheCaller) -> Response:
    """Live workers with their devices and jobs, and the length of the queue."""
    return polled(request, service.ledger.workers.show(caller.only_owner))


@_guarded.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(service: TheService, caller: TheCaller) -> Response:
    """For Prometheus. The figures come from the ledger, so every copy of the API gives the same ones."""
    if caller.only_owner:
        raise ConversionError("access_denied", "The metrics count every key's jobs, so they need an admin's key.")
    return Response(generate_latest(_LedgerCollector(service.ledger)), media_type=CONTENT_TYPE_LATEST)


router.include_router(_guarded)


class _LedgerCollector(Collector):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def collect(self) -> Iterator[Metric]:
        totals, workers = self._ledger.totals(), self._ledger.workers.show()
        yield GaugeMetricFamily("ckptforge_running_jobs", "Jobs that are running.", totals.pop(("jobs", "running")))
        queued = GaugeMetricFamily("ckptforge_queued_jobs", "Jobs that wait.", labels=["device"])
        for device, count in workers.queued.items():
            queued.add_metric([device], count)
        yield queued
        live = GaugeMetricFamily("ckptforge_workers", "Live workers.", labels=["device"])
        for kind in ("cpu", "cuda"):
            live.add_metric([kind], sum(worker.device.startswith(kind) for worker in workers.data))
        yield live
        for total, (metric, label, description) in _COUNTERS.items():
            counter = CounterMetricFamily(metric, description, labels=[label])
            for (name, value), amount in sorted(totals.items()):
                if name == total:
                    counter.add_metric([value], amount)
            yield counter
        counts = accumulate(totals.get(("seconds", str(bound)), 0) for bound in SECONDS_BUCKETS)
        buckets = [(floatToGoString(bound), count) for bound, count in zip(SECONDS_BUCKETS, counts, strict=True)]  # type: ignore[no-untyped-call]
        description = "From a succeeded job's first start to its end."
        yield HistogramMetricFamily("ckptforge_job_seconds", description, buckets, totals.get(("seconds", "sum"), 0))

"""The service itself: a tiny job, a large ledger, and many clients."""

import asyncio
import statistics
import time

import httpx
from sqlalchemy import insert, select

from benchmarks.ledgers import open_ledger
from benchmarks.measuring import against, median, print_table, run_job, seconds
from ckptforge.ledger.tables import jobs
from tests.support.checks import EXAMPLE

CLIENTS, POLLING_SECONDS = 100, 20


def measure(inputs, runs, device, start_service):
    with start_service() as service:
        tiny = median([run_job(service, {"source": str(EXAMPLE)}) for _ in range(21)]).seconds
        table = [("A tiny job, from submit to succeeded", seconds(tiny), against(tiny < 0.5, "0.5 s"))]
        job_id = service.get("/v1/jobs")["data"][0]["id"]
        route, latencies = f"/v1/jobs/{job_id}", []
        for total in (100, 100_000):
            _fill_ledger(service, total)
            latencies.append(_latency(service, route))
        few, many = latencies
        result = f"{many * 1000:.1f} ms, against {few * 1000:.1f} ms with 100"
        table.append(("A poll with 100,000 jobs", result, against(many <= 2 * few, "2x")))
        replies = asyncio.run(_poll_together(service.url + route))
        errors, slow = replies.count(None), statistics.quantiles(filter(None, replies), n=100)[-1]
        result = f"{errors} errors in {len(replies):,} polls; 99% within {slow * 1000:.0f} ms"
        table.append((f"{CLIENTS} clients polling once a second", result, against(not errors, "no error")))
    print_table("The service, on SQLite and the embedded broker", ("Measure", "Result", "Target"), table)


def _fill_ledger(service, total):
    """With copies of a real finished job."""
    ledger = open_ledger(f"sqlite:///{service.folder}/home/ledger.db")
    ledger.search.index.catch_up()  # or the API would index every copy while it is timed
    with ledger.database.writing() as transaction:
        last = transaction.execute(select(jobs).order_by(jobs.c.serial.desc()).limit(1)).mappings().one()
        for first in range(last["serial"] + 1, total + 1, 5000):
            serials = range(first, min(total + 1, first + 5000))
            transaction.execute(insert(jobs), [{**last, "serial": serial, "id": f"job_{serial}"} for serial in serials])


def _latency(service, route):
    return statistics.median(service.http.get(route).raise_for_status().elapsed.total_seconds() for _ in range(200))


async def _poll_together(url):
    """Each reply's seconds, or None for an error."""

    async def poll(client, due):
        await asyncio.sleep(due - time.monotonic())
        try:
            return (await client.get(url)).raise_for_status().elapsed.total_seconds()
        except httpx.HTTPError:
            return None

    async def one_client(client, start):
        async with client:
            return [await poll(client, start + second) for second in range(POLLING_SECONDS)]

    clients = [httpx.AsyncClient() for _ in range(CLIENTS)]
    now = time.monotonic()
    polled = await asyncio.gather(*(one_client(client, now + at / CLIENTS) for at, client in enumerate(clients)))
    return [reply for replies in polled for reply in replies]

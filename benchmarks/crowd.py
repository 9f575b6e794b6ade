"""The API beside many clients that wait, and the size of a page of large jobs."""

import asyncio
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import ledgers
from benchmarks.measuring import against, print_table
from tests.support.servers import PostgreSQL
from tests.support.service import Service

CLIENTS, RANKS, PAGE = 1000, 640, 200
HELD_SECONDS = 20  # as `Job.wait` asks
POLLS, CANCELS = 200, 20


def measure(inputs, runs, device, start_service):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * CLIENTS), most))
    table = []
    with PostgreSQL() as postgresql, tempfile.TemporaryDirectory(dir=inputs.folder) as folder:
        for database, url in {"SQLite": f"sqlite:///{folder}/a.db", "PostgreSQL": postgresql.new_database()}.items():
            ledgers.fill(ledger := ledgers.open_ledger(url), CLIENTS + PAGE, _waiting_or_large, time.time())
            ledgers.index(ledger)
            with Service(Path(tempfile.mkdtemp(dir=folder)), database_url=url) as service:
                service.start_api()
                rows = asyncio.run(_beside_a_crowd(service.port, ledgers.job_ids(ledger)[:CLIENTS]))
                table += [(database, *row) for row in [*rows, *_pages(service, runs)]]
    print_table("A crowd", ("Database", "Measure", "Result", "Target"), table)


def _waiting_or_large(row, number):
    if number < CLIENTS:
        return {"status": "queued", "result": None, "worker": None, "started_at": None, "finished_at": None}
    folder = f"s3://runs/exp7/checkpoint-{number}/global_step{number}"
    names = [f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for rank in range(RANKS) for kind in ("model", "optim")]
    sources = [{"uri": f"{folder}/{name}", "size": 10**9, "version": "0" * 32} for name in names]
    return {"result": {**row["result"], "sources": sources}}


def _pages(service, runs):
    for name, query in {"": {}, ", with `results=true`": {"results": True}}.items():
        replies = [service.http.get("/v1/jobs", params={"limit": PAGE, **query}) for _ in range(runs)]
        took = statistics.median(reply.raise_for_status().elapsed.total_seconds() for reply in replies)
        result = f"{len(replies[0].content) / 1e6:.1f} MB in {took * 1000:.0f} ms"
        yield f"A page of {PAGE} jobs of {RANKS} ranks{name}", result, ""


async def _beside_a_crowd(port, job_ids):
    """Each client waits for a job of its own. Their first waits differ, so that they ask again at an even rate."""
    routes = {"A poll": f"/v1/jobs/{job_ids[0]}", "`/readyz`": "/readyz"}
    alone = [await _latencies(port, route) for route in routes.values()]
    clients = []
    for number, job_id in enumerate(job_ids):
        clients.append(asyncio.create_task(_wait_for_end(port, job_id, 1 + number % HELD_SECONDS)))
        await asyncio.sleep(0.004)
    await asyncio.sleep(1)
    rows = []
    for (name, route), few in zip(routes.items(), alone, strict=True):
        many = await _latencies(port, route)
        result = f"{many[0] * 1000:.1f} ms (95%: {many[1] * 1000:.1f}), against {few[0] * 1000:.1f} ms alone"
        rows.append((f"{name} beside {CLIENTS:,} waiting clients", result, against(many[0] <= 2 * few[0], "2x")))
    assert not any(client.done() for client in clients)
    connection, delays = await asyncio.open_connection("127.0.0.1", port), []
    for job_id, client in zip(job_ids[:CANCELS], clients, strict=False):
        started = time.monotonic()
        await _ask(connection, f"POST /v1/jobs/{job_id}/cancel")
        await client
        delays.append(time.monotonic() - started)
    return [*rows, ("From a cancel to its waiting client's reply", f"{statistics.median(delays) * 1000:.0f} ms", "")]


async def _wait_for_end(port, job_id, seconds):
    connection = await asyncio.open_connection("127.0.0.1", port)
    while not (await _ask(connection, f"GET /v1/jobs/{job_id}", seconds))["finished_at"]:
        seconds = HELD_SECONDS


async def _latencies(port, route):
    """The median and the 95th percentile."""
    connection, times = await asyncio.open_connection("127.0.0.1", port), []
    for _ in range(POLLS):
        await asyncio.sleep(0.01)
        started = time.monotonic()
        await _ask(connection, f"GET {route}")
        times.append(time.monotonic() - started)
    return statistics.median(times), statistics.quantiles(times, n=20)[-1]


async def _ask(connection, request, wait=0):
    """By hand, since a thousand httpx clients would take the core that is being measured."""
    reader, writer = connection
    writer.write(f"{request} HTTP/1.1\r\nHost: localhost\r\nPrefer: wait={wait}\r\n\r\n".encode())
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    assert head.startswith(b"http/1.1 200"), head
    return json.loads(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])))

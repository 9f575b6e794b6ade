"""Finding jobs in ledgers of three sizes, on both databases.

Jobs alternate between two teams, which differ in all that can be filtered on. So each filter matches half of the jobs,
and two of different teams match at most the five oldest, which are of both: the worst case for a join of indexes.
The dashboard's requests are sent with a key that sees every job and with a named one, and the worse ratio counts.
"""

import statistics
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path
from urllib.parse import urlencode

from benchmarks import ledgers
from benchmarks.measuring import against, print_table
from ckptforge.api.keys_file import add_key
from ckptforge.storage.roots import NamedKey
from tests.support.servers import PostgreSQL
from tests.support.service import Service

SIZES = 1_000, 10_000, 100_000
MIXED, SUSPECTS = 5, 8
QUEUED, RUNNING = range(900, 940), range(940, 944)  # as many in each ledger, and deep in the larger ones
TEAMS = [
    {"status": "succeeded", "owner": "alice", "source": "s3://runs/a", "output": "s3://models/a"}
    | {"metadata.lr": "2e-5", "metadata.data": "code", "q": "llama"},
    {"status": "failed", "owner": "bob", "source": "s3://runs/b", "output": "s3://models/b"}
    | {"metadata.lr": "1e-4", "metadata.data": "chat", "q": "qwen"},
]
# What the dashboard's pages poll.
LIST, STEPS = "/v1/jobs?results=false", "/v1/jobs?order=step&limit=100"
DASHBOARD = {
    "The list": LIST,
    "Its workers and queue": "/v1/workers",
    "A word that half match": f"{LIST}&q=lla",
    "Two such words, no job": f"{LIST}&q=llama+chat",
    "One job's name": f"{LIST}&q=exp1/checkpoint-3000",
    "Every field of the search": f"{LIST}&q=lla&status=succeeded&owner=alice&metadata.lr=2e-5&created_after=2000-01-01",
    "A run": f"{STEPS}&run=exp1&owner=alice",
    "A batch": f"{STEPS}&batch=batch_1",
    "The workers' jobs": f"{LIST}&status=running&limit=200",
}


def measure(inputs, runs, device, start_service):
    now, table = time.time(), []
    with PostgreSQL() as postgresql, tempfile.TemporaryDirectory(dir=inputs.folder) as folder:
        for database, urls in {
            "SQLite": [f"sqlite:///{folder}/{size}.db" for size in SIZES],
            "PostgreSQL": [postgresql.new_database() for _ in SIZES],
        }.items():
            for url, size in zip(urls, SIZES, strict=True):
                ledgers.fill(ledger := ledgers.open_ledger(url), size, of_a_team, now)
                indexing = ledgers.index(ledger)
            with ExitStack() as stack:
                services = [stack.enter_context(serve(folder, url)) for url in urls]
                table += [(database, *row) for row in compare(services, runs, now)]
            table.append((database, f"Indexing {SIZES[-1]:,} jobs", f"{indexing:.0f} s", "", "", ""))
    print_table("Finding jobs", ("Database", "Request", "Smaller", "Largest", "Ratio", "Target"), table)


def serve(folder, url):
    service = Service(Path(tempfile.mkdtemp(dir=folder)), database_url=url, api_keys="sees-every-job")
    key = add_key(service.folder / "home/keys.yaml", NamedKey("alice"))
    service.as_alice = {"Authorization": f"Bearer {key}"}
    service.start_api()
    return service


def of_a_team(row, number):
    """A run has 100 steps, but for one that has a tenth of all jobs. The oldest 100 jobs are a batch."""
    team = TEAMS[0 if number < MIXED else number % 2]
    other = TEAMS[1] if number < MIXED else team
    run, step = ("long", number) if number % 20 < 2 else (f"exp{number // 200}", number % 200 * 500)
    source = {**row["recipe"]["source"], "uri": f"{team['source']}/{other['q']}-8b/{run}/checkpoint-{step}"}
    output = {**row["recipe"]["output"], "uri": f"{other['output']}/{run}/{step}"}
    labels = {"run": run, "step": step, "lr": float(team["metadata.lr"]), "data": other["metadata.data"]}
    failure = {"code": "corrupt_checkpoint", "message": f"{source['uri']} is cut short.", "retryable": False}
    recipe = {**row["recipe"], "source": source, "output": output}
    return {
        "status": team["status"],
        "owner": other["owner"],
        "recipe": recipe,
        "request": {"recipe": recipe, "metadata": labels},
        "batch": "batch_1" if number < 100 else None,
        "step_order": step,
        **({"error": failure, "result": None} if team["status"] == "failed" else {}),
        **(_unfinished(row, "queued") if number in QUEUED else {}),
        **(_unfinished(row, "running") if number in RUNNING else {}),
    }


def _unfinished(row, status):
    never = row["created_at"] + 2 * ledgers.DAYS * ledgers.DAY
    return {"status": status, "due_at": never, "finished_at": None, "result": None, "error": None}


def compare(services, runs, now):
    """Rows of the request, its time with the smaller and the largest ledger, and their ratio."""
    small, middle, large = services
    for name, url in DASHBOARD.items():
        by_key = [_times_of([small, large], url, 10 * runs, as_alice) for as_alice in (False, True)]
        yield _row(f"{name}, from {SIZES[0]:,}", max(by_key, key=_ratio))
    dates = {"created_after": _days_ago(now, ledgers.DAYS + 1), "created_before": _days_ago(now, ledgers.DAYS / 2)}
    parts = [{name: value} for name, value in TEAMS[0].items()] + [dates]
    agreeing = [_joined(some) for count in range(1, len(parts) + 1) for some in combinations(parts, count)]
    differing = [
        {**query, names[-1]: TEAMS[1][names[-1]]}
        for query in agreeing
        if len(names := [name for name in query if name in TEAMS[1]]) > 1
    ]
    in_step_order = [
        {**together, "order": "step", **more}
        for together in ({"run": "long"}, {"batch": "batch_1"})
        for more in ({}, dates, {"owner": "bob"}, {"owner": "bob", "status": "succeeded"}, {"q": "llama chat"})
    ]
    for name, queries in {"full pages": agreeing, "few or none": differing, "step order": in_step_order}.items():
        timed = sorted(((_times([middle, large], it, runs), it) for it in queries), key=lambda it: _ratio(it[0]))
        yield _row(f"{len(queries)} combinations, {name}, from {SIZES[1]:,}: the median", timed[len(timed) // 2][0])
        # Among hundreds of short timings, the worst is a hiccup. So the suspects are timed again, for longer.
        again = (_times([middle, large], query, 5 * runs) for _, query in timed[-SUSPECTS:])
        yield _row("The worst of them", max(again, key=_ratio))


def _ratio(times):
    return times[1] / times[0]


def _times(services, query, runs):
    return _times_of(services, f"/v1/jobs?{urlencode(query)}", runs)


def _times_of(services, url, runs, as_alice=False):
    """Medians. The ledgers take turns, so that both meet the same noise."""
    keys = {service: service.as_alice if as_alice else None for service in services}
    replies = [[service.http.get(url, headers=key) for service, key in keys.items()] for _ in range(runs)]
    assert len({len(reply.raise_for_status().json()["data"]) for reply in replies[0]}) == 1, url
    return [statistics.median(reply.elapsed.total_seconds() for reply in each) for each in zip(*replies, strict=True)]


def _row(name, times):
    few, many = times
    return (
        name,
        f"{few * 1000:.1f} ms",
        f"{many * 1000:.1f} ms",
        f"{_ratio(times):.2f}x",
        against(many <= 2 * few, "2x"),
    )


def _joined(parts):
    return {name: value for part in parts for name, value in part.items()}


def _days_ago(now, days):
    return datetime.fromtimestamp(now - days * ledgers.DAY, UTC).isoformat()

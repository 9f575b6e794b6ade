"""On SQLite and on PostgreSQL."""

import random
from dataclasses import replace

import pytest
from sqlalchemy import func, select

from ckptforge import ConversionError, Recipe
from ckptforge.ledger import bitmaps, search, search_index, tables
from ckptforge.ledger.batches import NewBatch
from ckptforge.ledger.leases import Ending
from ckptforge.ledger.requests import NewJob
from ckptforge.ledger.search import Filters
from ckptforge.recipe.request import JobRequest
from ckptforge.storage.roots import NamedKey
from tests.support.checks import refused
from tests.support.ledgers import CPU_WORKER, add_job

SEED = 98765432109876543210


@pytest.fixture
def ledger(open_ledger, monkeypatch):
    """With sizes so small that a few jobs cross every boundary."""
    for module, name, size in [
        (bitmaps, "_BLOCK", 16),
        (search_index, "_SPAN", 4),
        (search_index, "_JOBS_AT_ONCE", 25),
        (search, "_FEW", 5),
        (search, "_STEPS_AT_ONCE", 4),
    ]:
        monkeypatch.setattr(module, name, size)
    return open_ledger()


def new_job(number, owner=None, metadata=(), **recipe):
    request = JobRequest(recipe=Recipe.parse({"source": "/in", "output": "/out", **recipe}), metadata=dict(metadata))
    return NewJob(f"job_{number:020x}", request, request.recipe, 60, key=owner and NamedKey(owner))


def found(ledger, filters, order="newest", limit=200):
    jobs, has_more = [], True
    while has_more:
        page = ledger.search.page(filters, order, jobs[-1].id if jobs else None, limit)
        jobs, has_more = jobs + page.data, page.has_more
    return jobs


def passes(job, filters):
    return (
        all(owner in (None, job.owner) for owner in (filters.owner, filters.seen_by))
        and job.status in (filters.statuses or [job.status])
        and filters.run in (None, job.run)
        and job.recipe["source"]["uri"].startswith(f"{filters.source or ''}/")
        and job.recipe["output"]["uri"].startswith(f"{filters.output or 's3:/'}/")
        and all(str(job.metadata[key]) == value for key, value in filters.labels.items())
        and filters.text in job.recipe["source"]["uri"]
        and filters.since <= job.created_at.timestamp() < filters.before
    )


def test_any_filters_give_what_reading_every_job_gives(ledger):
    choose = (chance := random.Random(1)).choice
    with ledger.database.writing() as transaction:
        for number in range(70):
            labels = {"run": choose("ab"), "lr": choose([1, 2]), "step": choose([3, 20, 100, "best"])}
            source, output = f"/runs/{choose(['llama', 'llama2', 'qwen'])}/a", f"s3://{choose('xy')}/{number}"
            new = new_job(number, choose(["alice", "bob", None]), labels, source=source, output=output)
            (row,) = ledger.requests.add(transaction, [new])
            created = choose([number] * 9 + [chance.randrange(70)])  # some while the clock was wrong
            transaction.execute(tables.jobs.update().where(tables.jobs.c.id == row.id).values(created_at=created))
    options = {
        "seen_by": ["alice"],
        "owner": ["alice", "bob"],
        "statuses": [["queued"], ["running", "canceled"]],
        "run": "ab",
        "source": ["/runs/llama", "/runs"],
        "output": ["s3://x"],
        "labels": [{"lr": "1"}, {"lr": "2", "step": "20"}],
        "text": ["llama", "qw"],
        "since": range(75),
        "before": range(75),
    }
    for _ in range(3):
        everything = found(ledger, Filters())
        for _ in range(12):
            filters = Filters(
                **{name: choose(options[name]) for name in chance.sample(list(options), choose([1, 2, 4]))}
            )
            assert found(ledger, filters, limit=choose([7, 30])) == [job for job in everything if passes(job, filters)]
            filters = replace(filters, run="a")
            in_order = sorted(everything, key=lambda job: (job.step or 999, job.id))
            assert found(ledger, filters, "step", 9) == [job for job in in_order if passes(job, filters)]
        ledger.leases.claim(CPU_WORKER)
        canceled = [ledger.requests.cancel(job.id).id for job in chance.sample(everything, 8)]
        with ledger.database.writing() as transaction:
            transaction.execute(tables.jobs.update().where(tables.jobs.c.id.in_(canceled[:3])).values(finished_at=1))
        ledger.prune()


def test_a_label_is_found_by_any_spelling_of_its_number_and_by_no_neighbour(ledger):
    values = [2e-5, 1.0, SEED, SEED + 1, "1.0", "007", True, -0.5, 0, 1e20, 100]
    for value in values:
        add_job(ledger, metadata={"a": value})
    for texts, expected in [
        (["2e-5", "2e-05", "0.00002", "20E-6"], [2e-5]),
        (["1", "1e0"], [1.0]),
        (["1.0"], [1.0, "1.0"]),
        ([str(SEED)], [SEED]),
        (["007"], ["007"]),
        (["true"], [True]),
        (["-0.5"], [-0.5]),
        (["0", "-0.0"], [0]),
        (["1e20", "1e+20", "100000000000000000000"], [1e20]),
        (["100"], [100]),
        (["7", "0.5", "", "nan", "1e" + "9" * 30, "\0"], []),
    ]:
        for text in texts:
            got = [job.metadata["a"] for job in found(ledger, Filters(labels={"a": text}))[::-1]]
            assert list(map(repr, got)) == list(map(repr, expected)), text


def test_text_and_locations(ledger):
    adapter = [{"op": "merge_lora", "adapter": "s3://runs/sft/checkpoint-5000"}]
    saved = {"run": "Größe", "step": 7, "saved_at": 0, "checkpoint": "/runs/exp7/checkpoint-500"}
    for new in (
        new_job(0xABCDEF << 56, "alice", {"lr": 2e-5}, source="hf://org/TinyLlama-1.1B@v2", steps=adapter),
        new_job(
            1, None, {"seed": SEED, "team": "a"}, source="/slurm/job_48213", training=saved, output="/m/exp8-7.gguf"
        ),
    ):
        ledger.requests.submit(new)
    assert found(ledger, Filters(text="missing")) == []
    ledger.leases.release(
        ledger.leases.claim(CPU_WORKER), Ending(error=ConversionError("corrupt_checkpoint", "Missing"))
    )
    (second, first) = (job.id for job in found(ledger, Filters()))
    texts = {
        (first,): "llama|tinyllama|TINYL|TinyLlama-1.1B|tinyllama-1.1b|5000|sft ali|merge_lora|lr=2e-5|lr=0.00002|"
        f"job_abcd|{first} missing|corrupt_checkpoint",
        (second,): f"exp7|exp7/check|checkpoint-500|{SEED}|GRÖSSE|gguf|team=a|job_48213",
        (second, first): "checkpoint| |runs/",
        (): f"exp78|50|llama exp7|exp8/checkpoint|team=b|{SEED + 1}|job_abce|%' or 2=3|_x\0",
    }
    for expected, queries in texts.items():
        for text in queries.split("|"):
            assert tuple(job.id for job in found(ledger, Filters(text=text))) == expected, text
    places = {"hf://org/TinyLlama-1.1B": [first], "s3://": [first], "/runs/exp7": [second], "/runs/exp": []}
    for source, expected in {**places, "/": [second], "s3://runs/sft/checkpoint-500": []}.items():
        assert [job.id for job in found(ledger, Filters(source=source))] == expected, source


def test_a_batch_is_listed_in_step_order_and_pruning_leaves_nothing_of_it(ledger):
    jobs = [replace(new_job(step, metadata={"step": 1}), step=step) for step in range(10, 90, 10)]
    ledger.batches.submit(NewBatch("batch_1", jobs[0].request, jobs))
    assert [job.step for job in found(ledger, Filters(batch="batch_1"), "step", 3)] == list(range(10, 90, 10))
    ledger.batches.cancel("batch_1")
    with ledger.database.writing() as transaction:
        transaction.execute(tables.jobs.update().values(finished_at=1))
    ledger.prune()
    with refused("not_found"):
        ledger.batches.get("batch_1")
    with ledger.database.reading() as transaction:
        assert transaction.execute(select(func.count()).select_from(tables.bitmaps)).scalar() == 0

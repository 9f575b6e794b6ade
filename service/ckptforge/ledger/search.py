"""Finding jobs. The index proposes candidates in order, and their rows are fetched until the page is full."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from sqlalchemy import and_, func, select, tuple_

from ckptforge.ledger import terms
from ckptforge.ledger.bitmaps import Serials, having, number_of
from ckptforge.ledger.database import Database, Transaction
from ckptforge.ledger.records import find, no_such_job
from ckptforge.ledger.search_index import SearchIndex
from ckptforge.ledger.showing import Results, listed_columns, show_listed
from ckptforge.ledger.tables import JobRow, jobs, spans
from ckptforge.schemas.jobs import Job, Order, Page

_START_OF_ID = re.compile("job_[0-9a-f]{4,}")
_HIGHEST = 2**63 - 1
_FEW = 100  # matches, which are sorted; more are met soon enough along the index of steps
_STEPS_AT_ONCE = 256


@dataclass(frozen=True)
class Filters:
    """A job must pass all of them."""

    seen_by: str | None = None  # the one owner whose jobs exist, for this search
    statuses: Sequence[str] = ()
    owner: str | None = None
    batch: str | None = None
    run: str | None = None
    source: str | None = None
    output: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    text: str = ""
    since: float = -math.inf
    before: float = math.inf

    @cached_property
    def term_groups(self) -> list[list[str]]:
        """A job needs one term of each."""
        places = {"source": self.source, "output": self.output}
        names = [("owner", self.seen_by), ("owner", self.owner), ("batch", self.batch), ("run", self.run)]
        names += [(kind, uri.rstrip("/")) for kind, uri in places.items() if uri]
        groups = [[terms.named(kind, name)] for kind, name in names if name is not None]
        groups += [terms.for_label(key, value) for key, value in self.labels.items()]
        if self.statuses:
            groups.append([terms.named("status", status) for status in set(self.statuses)])
        pieces = _START_OF_ID.sub(" ", self.text).split()
        return groups + [[term] for piece in pieces for term in terms.for_text(piece)]

    @property
    def is_dated(self) -> bool:
        return math.isfinite(self.since) or math.isfinite(self.before)

    def admit(self, row: JobRow) -> bool:
        """What the index knows only roughly, what may have changed since, and what must not rest on it."""
        is_seen = self.seen_by in (None, row.owner)
        return is_seen and self.since <= row.created_at < self.before and row.status in (self.statuses or [row.status])


class Search:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.index = SearchIndex(database)

    def page(
        self,
        filters: Filters,
        order: Order = "newest",
        after: str | None = None,
        limit: int = 20,
        results: Results = "abridged",
    ) -> Page[Job]:
        """The order of steps needs a batch or a run."""
        if filters.term_groups or filters.text or filters.is_dated:
            self.index.catch_up()
        with self._database.reading() as transaction:
            last = find(transaction, after) if after else None
            if last and filters.seen_by not in (None, last.owner):
                raise no_such_job(last.id)
            candidates = _candidates(transaction, filters, order, last, limit + 1)
            rows: list[JobRow] = []
            while len(rows) <= limit and (serials := list(islice(candidates, limit + 1))):
                query = select(*listed_columns(results)).where(jobs.c.serial.in_(serials))
                found = {row.serial: row for row in transaction.execute(query) if filters.admit(row)}
                rows += [found[serial] for serial in serials if serial in found]
            return Page[Job](data=show_listed(transaction, rows[:limit], results), has_more=len(rows) > limit)


def _candidates(transaction: Transaction, filters: Filters, order: Order, last: JobRow, count: int) -> Iterator[int]:
    lowest, highest = _serials_of_dates(transaction, filters) if filters.is_dated else (0, _HIGHEST)
    if last and order == "newest":
        highest = min(highest, last.serial - 1)
    matches = having(transaction, filters.term_groups) if filters.term_groups else None
    for start in _START_OF_ID.findall(filters.text):
        named = select(jobs.c.serial).where(jobs.c.id >= start, jobs.c.id < f"{start}g")
        serials = Serials.of(transaction.execute(named).scalars())
        serials |= having(transaction, [[term] for term in terms.for_text(start)])  # a folder may have such a name
        matches = serials if matches is None else matches & serials
    if matches is None:
        return _all_between(transaction, lowest, highest, count)
    matches = matches.between(lowest, highest)
    return matches.descending() if order == "newest" else _by_step(transaction, filters, matches, last)


def _serials_of_dates(transaction: Transaction, filters: Filters) -> tuple[int, int]:
    """The first and the last job of the period. Between them, a clock that was set back may have left others."""
    overlapping = and_(spans.c.latest >= filters.since, spans.c.earliest < filters.before)
    first, last = transaction.execute(select(func.min(spans.c.first), func.max(spans.c.last)).where(overlapping)).one()
    if first is None:
        return 1, 0
    within = select(jobs.c.serial).where(jobs.c.serial.between(first, last)).limit(1)
    lowest = within.where(jobs.c.created_at >= filters.since).order_by(jobs.c.serial)
    highest = within.where(jobs.c.created_at < filters.before).order_by(jobs.c.serial.desc())
    first, last = transaction.execute(select(lowest.scalar_subquery(), highest.scalar_subquery())).one()
    return (1, 0) if None in (first, last) else (first, last)


def _all_between(transaction: Transaction, lowest: int, highest: int, count: int) -> Iterator[int]:
    newest = select(jobs.c.serial).order_by(jobs.c.serial.desc()).limit(count)
    while serials := transaction.execute(newest.where(jobs.c.serial.between(lowest, highest))).scalars().all():
        yield from serials
        highest = serials[-1] - 1


def _by_step(transaction: Transaction, filters: Filters, matches: Serials, last: JobRow) -> Iterator[int]:
    place = jobs.c.step_order, jobs.c.serial
    reached = (last.step_order, last.serial) if last else (-_HIGHEST - 1, 0)
    if len(matches) <= _FEW:
        places = transaction.execute(select(*place).where(jobs.c.serial.in_(list(matches.descending()))))
        yield from (serial for step, serial in sorted(places) if (step, serial) > reached)
        return
    together = jobs.c.batch == filters.batch if filters.batch else jobs.c.run_number == number_of(filters.run or "")
    onwards = select(*place).where(together).order_by(*place).limit(_STEPS_AT_ONCE)
    while some := transaction.execute(onwards.where(tuple_(*place) > reached)).all():
        yield from (serial for _, serial in some if serial in matches)
        reached = tuple(some[-1])

"""One progress figure and one pace for a job, however many workers write it."""

from typing import Any

from ckptforge.ledger.database import Transaction
from ckptforge.ledger.spreads import tally
from ckptforge.ledger.tables import JobRow
from ckptforge.schemas.progress import Progress

_PACE_SECONDS = 5  # about how far back the pace looks
_STALLED_BYTES_PER_SECOND = 1000


def reported(transaction: Transaction, row: JobRow, progress: Progress) -> dict[str, Any]:
    """The job's columns, from its holder's own progress."""
    values: dict[str, Any] = {**progress._asdict(), "bytes_per_second": None}
    if progress.phase != "reading" and (shared := tally(transaction, row, progress.bytes_done)):
        values |= {"bytes_done": min(shared.bytes_done, progress.bytes_total), "workers": shared.workers}
    if progress.phase == row.phase == "writing" and (seconds := transaction.now - row.heard_at) > 0:
        latest = max(0, values["bytes_done"] - row.bytes_done) / seconds
        pace = row.bytes_per_second or latest
        pace += (latest - pace) * seconds / (seconds + _PACE_SECONDS)
        values["bytes_per_second"] = pace if pace > _STALLED_BYTES_PER_SECOND else None
    return values

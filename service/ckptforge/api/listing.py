"""The list of jobs, and its filters."""

import re
from datetime import UTC, datetime
from math import inf
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ckptforge.api.access import TheCaller
from ckptforge.api.bodies import UNCHANGED, polled
from ckptforge.api.problems import documented
from ckptforge.api.service import TheService
from ckptforge.errors import ConversionError
from ckptforge.ledger.search import Filters
from ckptforge.ledger.showing import Results
from ckptforge.schemas.jobs import Job, Order, Page
from ckptforge.schemas.messages import did_you_mean
from ckptforge.schemas.progress import Status
from ckptforge.storage import locations

router = APIRouter(prefix="/v1", tags=["jobs"], responses=documented(401, 403, 422, 503))

_MOST_LABELS = 8
_LABEL = "metadata."
_ROUNDING = 5e-7  # times are shown to the microsecond
RESULTS_HELP = "Default: each result with only its first `sources`. true gives them whole, and false leaves them out."


def _moment(text: str) -> datetime | None:
    """pydantic would take 20260301 for a count of seconds."""
    # In a URL, the + of a zone that was not escaped arrives as a space.
    written = re.sub(r"(:[0-9.]+) +\+?([0-9]{2}(:?[0-9]{2})?)$", r"\1+\2", text.strip().upper())
    try:
        return datetime.fromisoformat(written) if written else None
    except ValueError:
        raise ValueError("Write it as 2026-03-01, or as 2026-03-01T09:30+01:00") from None


_Moment = Annotated[datetime | None, BeforeValidator(_moment)]


class _Listing(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    q: str = Field("", max_length=500)
    """Words, or their starts, in a job's locations, labels, owner, steps or error; or the start of its id."""
    status: list[Status] = Field(default_factory=list)
    """May be repeated."""
    owner: str = ""
    """A key's name."""
    source: str = ""
    """A location that the job reads, or a folder above one."""
    output: str = ""
    """Where the job writes, or a folder above that."""
    created_after: _Moment = None
    """A date or a time, included. Without a zone it is UTC."""
    created_before: _Moment = None
    """Likewise, and not included."""
    batch: str = ""
    """A batch's id."""
    run: str = ""
    """As a job's `run`."""
    order: Order = "newest"
    """`step` needs `run` or `batch`. Jobs with no step come last."""
    after: str = ""
    """The last id of the page before."""
    limit: int = Field(20, ge=1, le=200)
    results: bool | None = Field(None, description=RESULTS_HELP)


@router.get("/jobs", response_model=Page[Job], responses=UNCHANGED | documented(404))
def list_jobs(
    request: Request, service: TheService, caller: TheCaller, asked: Annotated[_Listing, Query()]
) -> Response:
    """The jobs that pass every filter. `metadata.KEY=VALUE` keeps those with that label."""
    if asked.order == "step" and not (asked.run or asked.batch):
        raise ConversionError("invalid_request", "order: The order of steps needs `run` or `batch`.")
    filters = Filters(
        seen_by=caller.only_owner,
        statuses=asked.status,
        owner=asked.owner.strip() or None,
        batch=asked.batch.strip() or None,
        run=asked.run or None,
        source=_location("source", asked.source),
        output=_location("output", asked.output),
        labels=_labels(request),
        text=asked.q,
        since=_seconds(asked.created_after, -inf),
        before=_seconds(asked.created_before, inf),
    )
    page = service.ledger.search.page(filters, asked.order, asked.after, asked.limit, wanted_results(asked.results))
    return polled(request, page)


def wanted_results(asked: bool | None) -> Results:
    return "abridged" if asked is None else "whole" if asked else "none"


def _labels(request: Request) -> dict[str, str]:
    """Also refuses what would be ignored: a filter that is misspelt, or given twice."""
    given = request.query_params
    for name in given:
        if name not in _Listing.model_fields and not name.startswith(_LABEL):
            hint = did_you_mean(name, _Listing.model_fields)
            raise ConversionError("invalid_request", f"Unknown parameter {name!r}.{hint}")
        if name != "status" and len(set(given.getlist(name))) > 1:
            raise ConversionError("invalid_request", f"{name}: It is given twice. Only `status` may be repeated.")
    labels = {name.removeprefix(_LABEL): value for name, value in given.items() if name.startswith(_LABEL)}
    if len(labels) > _MOST_LABELS:
        raise ConversionError("invalid_request", f"A list takes {_MOST_LABELS} metadata filters at most.")
    return labels


def _location(name: str, text: str) -> str | None:
    try:
        return locations.normalize_start(text) if text else None
    except ConversionError as error:
        raise ConversionError("invalid_request", f"{name}: {error}") from None


def _seconds(moment: datetime | None, otherwise: float) -> float:
    if moment is None:
        return otherwise
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - _ROUNDING

"""`Prefer: wait`: holding a reply back."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeVar

from fastapi import Header, Request

T = TypeVar("T")
_LONGEST_WAIT = 60
Prefer = Annotated[str, Header(description=f"`wait=N` holds the reply until the end, for N ≤ {_LONGEST_WAIT} s.")]


def seconds_to_wait(prefer: str) -> int:
    wanted = re.search(r'(?i)\bwait\s*=\s*"?(\d{1,9})', prefer)
    return min(int(wanted[1]), _LONGEST_WAIT) if wanted else 0


async def within(seconds: float, request: Request, work: Callable[[], Coroutine[Any, Any, T]]) -> T | None:
    """None if the time runs out or the client leaves first."""
    working, leaving = asyncio.create_task(work()), asyncio.create_task(_disconnection(request))
    try:
        await asyncio.wait([working, leaving], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        leaving.cancel()


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass

"""How far a conversion has come."""

from typing import Literal, NamedTuple

Phase = Literal["reading", "writing", "verifying", "publishing"]


class Progress(NamedTuple):
    phase: Phase
    bytes_done: int
    bytes_total: int

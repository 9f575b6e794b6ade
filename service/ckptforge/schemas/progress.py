"""How far a job has come."""

from typing import Literal, NamedTuple

Status = Literal["queued", "running", "succeeded", "failed", "canceled"]
Phase = Literal["reading", "writing", "verifying", "publishing"]


class Progress(NamedTuple):
    phase: Phase
    bytes_done: int
    bytes_total: int
    share_read: float | None = None  # while reading a checkpoint of many files: how many have been opened, up to 1

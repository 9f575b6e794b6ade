"""The one error that users see, and its codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

ErrorCode = Literal[
    "invalid_recipe",
    "invalid_setting",
    "source_not_found",
    "unsupported_format",
    "incomplete_checkpoint",
    "corrupt_checkpoint",
    "tensor_not_found",
    "shape_mismatch",
    "ambiguous_input",
    "unsupported_feature",
    "already_merged",
    "not_merged",
    "non_finite",
    "verification_failed",
    "output_exists",
    "superseded",
    "access_denied",
    "limit_exceeded",
    "source_changed",
    "storage_error",
    "worker_lost",
    "out_of_memory",
    "timed_out",
    "internal_error",
]

_TRANSIENT = frozenset({"storage_error", "worker_lost"})


class ConversionError(Exception):
    """A refusal or a fault. The message names the file, tensor or step, and what to do next."""

    def __init__(self, code: str, message: str, retryable: bool | None = None) -> None:
        super().__init__(code, message, retryable)
        self.code = code
        self.message = message
        self.retryable = code in _TRANSIENT if retryable is None else retryable

    def __str__(self) -> str:
        return self.message


@contextmanager
def tolerating(*codes: ErrorCode) -> Iterator[None]:
    """As `contextlib.suppress`."""
    try:
        yield
    except ConversionError as error:
        if error.code not in codes:
            raise

"""A hook's faults go to the log, never into training."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ckptforge.errors import ConversionError

log = logging.getLogger("ckptforge.hooks")


@contextmanager
def logged(consequence: str) -> Iterator[None]:
    try:
        yield
    except (ConversionError, OSError) as error:
        log.error("ckptforge: %s: %s", consequence, error)
    except Exception:
        log.exception("ckptforge: %s.", consequence)

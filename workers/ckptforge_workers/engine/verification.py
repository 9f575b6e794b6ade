"""The checks that `verify` names, run on an output that is stored but not yet published."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ckptforge.errors import ConversionError
from ckptforge.schemas.manifest import WrittenFile
from ckptforge.storage import File, Storage
from ckptforge.storage.reading import describe_change
from ckptforge_workers.engine.forward.check import run_forward


def verify_stored(
    checks: Collection[str], files: Sequence[WrittenFile], places: Mapping[str, str], warn: Callable[[str], None]
) -> None:
    """`places` says where each file can be read. `finite` is not run here: the writer checks as it goes."""
    storage = Storage()  # not the job's, which would record these files as sources
    stored: dict[str, File] = {}
    for written in files:
        file = storage.file(places[written.name])
        if file is None:
            raise _badly_stored(written, "is not there")
        if "readback" in checks:
            _evict_from_page_cache(file)
            if change := describe_change(file, written):
                raise _badly_stored(written, change)
        stored[written.name] = file
    if "forward" in checks:
        run_forward(stored, warn)


def _badly_stored(written: WrittenFile, fault: str) -> ConversionError:
    message = f"{written.name} was written, but when read back it {fault}."
    return ConversionError("verification_failed", f"{message} Check the disk or the store, then convert again.")


def _evict_from_page_cache(file: File) -> None:
    """So that what is read is what the disk holds."""
    if not file.store.remote and hasattr(os, "posix_fadvise"):
        with suppress(OSError), Path(file.uri).open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

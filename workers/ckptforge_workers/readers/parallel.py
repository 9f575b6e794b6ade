"""Opening many files at once, where waiting for a store is most of the work."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ckptforge.storage import Folder

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(work: Callable[[T], R], items: Sequence[T], folder: Folder) -> list[R]:
    if not folder.storage.store(folder.uri).remote:
        return list(map(work, items))
    with ThreadPoolExecutor(16, "open") as threads:
        return list(threads.map(work, items))

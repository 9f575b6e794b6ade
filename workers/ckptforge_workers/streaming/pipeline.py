"""Moves each byte once: blocks are read and computed side by side, then hashed and written in order."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch

from ckptforge.schemas.manifest import WrittenFile
from ckptforge.storage.store import Upload
from ckptforge_workers.streaming.blocks import Block, cut
from ckptforge_workers.streaming.evaluator import Evaluator
from ckptforge_workers.streaming.files import Deferred, OutputFile, Values
from ckptforge_workers.streaming.slabs import ALIGNMENT, Slab, SlabPool, pinnable
from ckptforge_workers.tensors.fetching import Wanted, fetch
from ckptforge_workers.tensors.lazy import Allocate

_MIB = 2**20
_REQUEST_THREADS = 32


@dataclass(frozen=True)
class Sizing:
    """How a memory budget is spent."""

    block_memory: int
    blocks: int
    threads: int  # that compute at once
    makers: int  # from a remote source there are more, since most are waiting for it
    upload_memory: int

    @classmethod
    def choose(
        cls, budget: int, threads: int, source_files: int, remote_source: bool, remote_output: bool, on_gpu: bool
    ) -> Self:
        upload_memory = budget // 2 if remote_output else 0
        room = budget - upload_memory
        # A block can need one request for each rank, so more ranks call for larger blocks.
        wanted = max(12 * _MIB, source_files * _MIB // 2) if remote_source else max(6 * _MIB, source_files * _MIB // 8)
        block_memory = max(1, min(wanted, room // 2))
        if on_gpu:
            block_memory = pinnable(block_memory)
        # From a disk, blocks beyond those that keep every thread busy only push each other out of the cache.
        blocks = max(1, min(room // block_memory, 16 if remote_source else 2 * threads + 4))
        return cls(block_memory, blocks, threads, blocks if remote_source else threads, upload_memory)


class Pipeline:
    def __init__(
        self, sizing: Sizing, evaluator: Evaluator, on_written: Callable[[int], None], on_failure: Callable[[], None]
    ) -> None:
        self._on_failure = on_failure  # ends the waiting of threads that are still at work
        self._sizing, self._evaluator, self._on_written = sizing, evaluator, on_written
        self._slabs = SlabPool(sizing.block_memory, sizing.blocks, evaluator.device)
        self._requests = ThreadPoolExecutor(_REQUEST_THREADS, "request")
        self._makers = ThreadPoolExecutor(sizing.makers, "make")
        self._turns = threading.Semaphore(sizing.threads)
        # One thread each, which keeps their work in the order in which it was handed in.
        self._hasher = ThreadPoolExecutor(1, "hash")
        self._writer = ThreadPoolExecutor(1, "write")
        self._failure: BaseException | None = None

    def write(self, files: Sequence[OutputFile], uploads: Mapping[str, Upload]) -> list[WrittenFile]:
        digests = {file.name: hashlib.sha256() for file in files}
        try:
            for file in files:
                self._feed(file, digests[file.name], uploads[file.name])
            self._writer.submit(lambda: None).result()
        except BaseException as failure:
            self._fail(failure)
        for threads in (self._writer, self._hasher, self._makers, self._requests):
            threads.shutdown()
        if self._failure:
            raise self._failure
        return [WrittenFile(name=file.name, size=file.size, sha256=digests[file.name].hexdigest()) for file in files]

    def _feed(self, file: OutputFile, digest: "hashlib._Hash", upload: Upload) -> None:
        for block in cut(file, self._sizing.block_memory):
            slab = self._slabs.reserve(block)
            if slab is None:
                return
            made = self._makers.submit(self._unless_failed, self._make, block, slab)
            hashed = self._hasher.submit(self._unless_failed, self._hash, block, made, digest)
            self._writer.submit(self._unless_failed, self._store, hashed, slab, upload)
            del block, slab, made, hashed  # or a whole tensor would stay in memory while the next is made
        self._writer.submit(self._unless_failed, upload.finish)

    def _unless_failed(self, stage: Callable[..., memoryview | None], *arguments: object) -> memoryview | None:
        try:
            return None if self._failure else stage(*arguments)
        except BaseException as failure:
            self._fail(failure)
            return None

    def _fail(self, failure: BaseException) -> None:
        self._failure = self._failure or failure
        self._slabs.close()
        self._on_failure()

    def _make(self, block: Block, slab: Slab) -> memoryview:
        # Aligned as in the file, so that each tensor's bytes can be viewed in its dtype.
        data = slab.take(block.size, block.offset % ALIGNMENT)
        fill_block(block, data, slab.take, self._evaluator, self._requests, self._turns)
        return data.numpy().data

    def _hash(self, block: Block, made: Future[memoryview | None], digest: "hashlib._Hash") -> memoryview | None:
        buffer = made.result()
        if buffer is None:
            return None
        for segment, place in block.places():
            piece = segment.piece
            if isinstance(piece, Deferred):
                buffer[place] = piece.render()
            elif isinstance(piece, Values) and piece.crc:
                piece.crc.update(buffer[place])
        digest.update(buffer)
        return buffer

    def _store(self, hashed: Future[memoryview | None], slab: Slab, upload: Upload) -> None:
        buffer = hashed.result()
        if buffer is not None:
            upload.write(buffer)
            self._on_written(len(buffer))
            self._slabs.release(slab)


def fill_block(
    block: Block,
    data: torch.Tensor,
    allocate: Allocate,
    evaluator: Evaluator,
    requests: Executor | None = None,
    turn: AbstractContextManager[object] | None = None,
) -> None:
    """Put all but the deferred pieces of a block into `data`."""
    wanted: list[Wanted] = []
    values = []
    for segment, place in block.places():
        piece, reading, target = segment.piece, segment.reading, data[place]
        if isinstance(piece, memoryview):
            target.numpy().data[:] = piece
        elif isinstance(piece, Values) and reading:
            # Stored bytes are read straight into their place in the file.
            wanted += reading.wanted(partial(target.narrow, 0, 0) if piece.tensor.verbatim else allocate)
            values.append((piece, reading, target))
    fetch(wanted, requests)
    with turn or nullcontext():
        for piece, reading, target in values:
            evaluator.fill(piece, reading, target)

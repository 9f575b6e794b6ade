"""Moves each byte once: blocks are read and computed side by side, then hashed and written in order.

SHA-256 cannot be shared out, so each file in flight has a lane: a thread that hashes it and one that writes it.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from ckptforge.schemas.manifest import WrittenFile
from ckptforge.storage.store import Sink
from ckptforge_workers.streaming.blocks import Block, cut
from ckptforge_workers.streaming.evaluator import Evaluator
from ckptforge_workers.streaming.files import Deferred, OutputFile, Values
from ckptforge_workers.streaming.sizing import Sizing
from ckptforge_workers.streaming.slabs import Slab, SlabPool
from ckptforge_workers.tensors.bits import Bytes
from ckptforge_workers.tensors.fetching import Wanted, fetch
from ckptforge_workers.tensors.lazy import Allocate

_REQUEST_THREADS = 32
_SMALL_SEGMENT_BYTES = 2**14
T = TypeVar("T")


class Pipeline:
    """Good for one `write`. `on_written` gets the size of each block, from one thread at a time."""

    def __init__(
        self, sizing: Sizing, evaluator: Evaluator, on_written: Callable[[int], None], on_failure: Callable[[], None]
    ) -> None:
        self._on_failure = on_failure  # ends the waiting of threads that are still at work
        self._sizing, self._evaluator, self._on_written = sizing, evaluator, on_written
        self._slabs = SlabPool(sizing.block_memory, sizing.blocks, evaluator.device)
        self._requests = ThreadPoolExecutor(_REQUEST_THREADS, "request")
        self._makers = ThreadPoolExecutor(sizing.makers, "make")
        self._turns = threading.Semaphore(sizing.threads)
        self._only_turn = threading.Semaphore()
        self._free_lanes = threading.Semaphore(sizing.lanes)
        self._lanes = ThreadPoolExecutor(sizing.lanes, "lane")
        self._reporting = threading.Lock()
        self._failure: BaseException | None = None

    def write(self, files: Iterable[OutputFile], uploads: Mapping[str, Sink]) -> list[WrittenFile]:
        """Files start in order, and the next is taken from `files` only once a lane is free for it."""
        started = []
        try:
            self._free_lanes.acquire()
            for file in files:
                started.append(self._lanes.submit(self._run_lane, file, uploads[file.name]))
                self._free_lanes.acquire()
                if self._failure:
                    break
            wait(started)  # no join: once that is interrupted, Python takes the thread for ended
        except BaseException as failure:
            self._fail(failure)
        for threads in (self._lanes, self._makers, self._requests):
            threads.shutdown()
        if self._failure:
            raise self._failure
        return [written for lane in started if (written := lane.result())]

    def _run_lane(self, file: OutputFile, upload: Sink) -> WrittenFile | None:
        written = self._unless_failed(self._write_file, file, upload)
        self._free_lanes.release()
        return written

    def _write_file(self, file: OutputFile, upload: Sink) -> WrittenFile | None:
        digest = hashlib.sha256()
        # One thread each, which keeps their work in the order in which it was handed in.
        with ThreadPoolExecutor(1, "hash") as hasher, ThreadPoolExecutor(1, "write") as writer:
            for block in cut(file, self._sizing.block_memory):
                slab = self._slabs.reserve(block)
                if slab is None:
                    break
                made = self._makers.submit(self._unless_failed, self._make, block, slab)
                hashed = hasher.submit(self._unless_failed, self._hash, block, made, digest)
                writer.submit(self._unless_failed, self._store, hashed, slab, upload)
                del block, slab, made, hashed  # or a whole tensor would stay in memory while the next is made
        if self._failure:
            return None
        upload.finish()
        return WrittenFile(name=file.name, size=file.size, sha256=digest.hexdigest())

    def _unless_failed(self, stage: Callable[..., T], *arguments: object) -> T | None:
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
        data = slab.take_first(block)
        # Small tensors cost only Python's time, and threads that hand its lock to and fro double that.
        is_small = block.size < _SMALL_SEGMENT_BYTES * len(block.segments)
        turn = self._only_turn if is_small else self._turns
        fill_block(block, data, slab.take, self._evaluator, self._requests, turn)
        return data.data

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

    def _store(self, hashed: Future[memoryview | None], slab: Slab, upload: Sink) -> None:
        buffer = hashed.result()
        if buffer is not None:
            upload.write(buffer)
            with self._reporting:
                self._on_written(len(buffer))
            self._slabs.release(slab)


def fill_block(
    block: Block,
    data: Bytes,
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
            target.data[:] = piece
        elif isinstance(piece, Values) and reading:
            # Stored bytes are read straight into their place in the file.
            wanted += reading.wanted(_in_place(target) if piece.tensor.verbatim else allocate)
            values.append((piece, reading, target))
    fetch(wanted, requests)
    with turn or nullcontext():
        for piece, reading, target in values:
            evaluator.fill(piece, reading, target)


def _in_place(target: Bytes) -> Allocate:
    return lambda _: target

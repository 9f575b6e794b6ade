"""Several files in flight at once."""

import hashlib
import signal
import threading
import zlib
from concurrent.futures import Future

import pytest
import torch

from ckptforge_workers.findings import Findings
from ckptforge_workers.streaming.evaluator import Evaluator
from ckptforge_workers.streaming.files import Crc32, Deferred, OutputFile, Values
from ckptforge_workers.streaming.non_finite import Leeway
from ckptforge_workers.streaming.pipeline import Pipeline
from ckptforge_workers.streaming.sizing import Sizing
from ckptforge_workers.tensors import CPU, constant

PATIENCE = 20


class Sink:
    def __init__(self, on_finish=lambda: None):
        self.data, self.is_finished, self.on_finish = b"", False, on_finish

    def write(self, data):
        self.data += data

    def finish(self):
        self.on_finish()
        self.is_finished = True


def files(count):
    """Each is its values, then their CRC."""
    for number in range(count):
        crc = Crc32()
        values = Values("w", constant(torch.arange(3000.0) + number), crc)
        yield OutputFile(str(number), [values, Deferred(4, lambda crc=crc: crc.value.to_bytes(4))])


def pipeline(lanes, on_written=lambda _: None, on_failure=lambda: None):
    return Pipeline(Sizing(4096, 4, 2, 2, lanes, 0), Evaluator(CPU, Findings(), Leeway()), on_written, on_failure)


@pytest.mark.parametrize("lanes", [1, 3])
def test_each_lane_has_one_file_in_flight_and_takes_the_next_when_it_is_free(lanes):
    together = threading.Barrier(lanes, timeout=PATIENCE)
    sinks, sizes = {str(number): Sink(together.wait) for number in range(6)}, []

    def taken():
        for number, file in enumerate(files(6)):
            assert number - sum(sink.is_finished for sink in sinks.values()) < lanes
            yield file

    written = pipeline(lanes, sizes.append).write(taken(), sinks)
    for number, file in enumerate(written):
        values = (torch.arange(3000.0) + number).numpy().tobytes()
        expected = values + zlib.crc32(values).to_bytes(4)
        assert (sinks[str(number)].data, file.sha256) == (expected, hashlib.sha256(expected).hexdigest())
    assert (len(written), sum(sizes)) == (6, 6 * 12004)


@pytest.mark.parametrize("where", ["upload", "listener"])
def test_a_fault_in_one_lane_fails_the_write(where):
    def fail(*_):
        raise OSError("full")

    sinks = {str(number): Sink() for number in range(6)}
    if where == "upload":
        sinks["1"].write = fail
    with pytest.raises(OSError, match="full"):
        pipeline(3, fail if where == "listener" else lambda _: None).write(files(6), sinks)
    assert not sinks["1"].is_finished


def test_an_interrupted_write_ends_only_after_its_lanes():
    """Its uploads are closed next, and a late write would go to whatever file had taken the descriptor."""
    all_started, has_ended, was_late, sink = threading.Event(), threading.Event(), Future(), Sink()
    has_failed = threading.Event()

    def taken():
        yield from files(1)
        all_started.set()

    def interrupt_once(*_):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        raise KeyboardInterrupt

    def write(_):
        all_started.wait(PATIENCE)
        while not has_failed.wait(0.01):  # a thread that is about to block misses a signal until it wakes
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        was_late.set_result(has_ended.wait(0.1))

    sink.write, handler = write, signal.signal(signal.SIGUSR1, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            pipeline(2, on_failure=has_failed.set).write(taken(), {"0": sink})
        has_ended.set()
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert not was_late.result(PATIENCE)


@pytest.mark.parametrize("remote", [False, True])
def test_lanes_follow_the_threads_as_far_as_the_budget_goes(remote):
    def lanes(budget, threads):
        return Sizing.choose(budget * 2**20, threads, 4, remote, remote, False).lanes

    assert [lanes(128, 1), lanes(128, 2), lanes(128, 64), lanes(1024, 16), lanes(8, 16)] == [1, 2, 4, 16, 1]


@pytest.mark.parametrize("threads", [1, 2, 8, 16])
def test_a_disks_blocks_keep_every_thread_busy_within_the_budget(threads):
    sizing = Sizing.choose(2**27, threads, 4, False, False, False)
    assert sizing.blocks >= threads + sizing.lanes
    assert sizing.blocks * sizing.block_memory <= 2**27

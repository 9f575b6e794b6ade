"""A `replace` in a bucket, with a fault before and after each of its requests in turn."""

import signal
import sys
import threading
import traceback
from itertools import count

import pytest

from ckptforge import ConversionError
from ckptforge.publication.marker import Fence
from ckptforge.publication.publication import InterruptedTooLate
from ckptforge.publication.recovery import recover
from ckptforge.publication.target import Target
from ckptforge.storage import Storage
from tests.service.publication.kit import LAYOUTS, OUT, assert_is_all, assert_unmixed, attempt, model, weight_files
from tests.support.servers import wait_until
from tests.support.strict_s3 import Refusal

DIFFUSERS = {"_diffusers_version": "0.35.0", "_class_name": "UNet2DModel"}


class Replacing:
    def __init__(self, store, folder, old, new, verify=(), config=None):
        self.store, self._source = store, model(folder / "new", 2, config)
        self._options, self._drops_a_name = LAYOUTS[new] | {"verify": verify}, old != new or old == "shards"
        attempt(model(folder / "old", 1, config), fence=Fence("old", 1), **LAYOUTS[old])
        self.start, self.old = store.snapshot(), store.contents("out")
        self.states, self.requests, self._audited = [], [], []
        store.after = self._record
        self.run()
        store.after = lambda _: None
        self.new = store.contents("out")
        assert None not in weight_files(self.old) + weight_files(self.new)
        assert weight_files(self.old) != weight_files(self.new)

    def _record(self, request):
        with self.store.lock:
            self.requests.append(request)
            if (state := self.store.snapshot()) not in self.states:
                self.states.append(state)

    def run(self):
        return attempt(self._source, fence=Fence("new", 1), **self._options)

    def assert_loads(self):
        assert_unmixed(self.store.contents("out"), self.old, self.new)

    def recover(self):
        """Returns whether the new output is the one that is there."""
        self.assert_loads()
        self.store.before = lambda _: None
        self.store.after = lambda request: request.changes_something and self.assert_loads()
        adopted = recover(Target(OUT, Storage()), Fence("new", 2))
        assert_unmixed(self.store.contents("out"), self.new if adopted else self.old)
        if (state := self.store.snapshot()) not in self._audited:
            assert_is_all(self.store, errands=self._drops_a_name)
            self._audited.append(state)
        return adopted is not None


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        ("shards", "shards", {}),
        ("one file", "one file", {"verify": ["readback"]}),
        ("one file", "shards", {}),
        ("shards", "one file", {}),
        ("shards", "torch", {}),
        ("torch", "shards", {}),
        ("one file", "shards", {"config": DIFFUSERS}),
        ("shards", "one file", {"config": DIFFUSERS}),
    ],
)
def test_a_killed_process_leaves_the_old_weights_or_the_new(direct, tmp_path, old, new, options):
    """A kill leaves the store as its last request did, so each such state is put back and recovered from."""
    replacing = Replacing(direct, tmp_path, old, new, **options)
    outcomes = []
    for state in replacing.states:
        direct.restore(state)
        outcomes.append(replacing.recover())
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {False, True}


def fail():
    raise Refusal(500, "InternalError")


def press_ctrl_c():
    """While the main thread waits for the request. A pool loses track of a thread whose start is interrupted."""
    main = threading.main_thread().ident

    def is_waiting():
        calls = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._current_frames()[main])]
        return calls[0] == "wait" and "start" not in calls

    wait_until(lambda: threading.get_ident() == main or is_waiting(), "the main thread to wait")
    signal.pthread_kill(main, signal.SIGINT)


@pytest.mark.parametrize("fault", [fail, press_ctrl_c])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_an_error_or_a_cancel_leaves_the_old_weights_or_the_new(direct, tmp_path, monkeypatch, fault, moment):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background run with it ignored
    replacing = Replacing(direct, tmp_path, "shards", "shards")

    def counts(request):
        return moment == "before" or request.changes_something  # after a read, all is as it was before

    outcomes = set()
    for number in range(sum(map(counts, replacing.requests))):
        direct.restore(replacing.start)
        seen = count()

        def hook(request, number=number, seen=seen):
            if counts(request) and next(seen) == number:
                fault()

        setattr(direct, moment, hook)
        try:
            said_finished = bool(replacing.run())
        except (ConversionError, KeyboardInterrupt) as stop:
            said_finished = isinstance(stop, InterruptedTooLate)
        assert next(seen) > number
        assert replacing.recover() == said_finished, number
        outcomes.add(said_finished)
    assert outcomes == {False, True}

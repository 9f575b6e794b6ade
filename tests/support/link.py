"""A network link on loopback: it relays TCP to one port, at a limited rate, and can be cut."""

import socket
import threading
import time
from contextlib import suppress

from tests.support.servers import free_port

_CHUNK = 2**16


class _Direction:
    """All connections share its rate."""

    def __init__(self, rate):
        self.rate, self.carried = rate, 0
        self._lock, self._free_at = threading.Lock(), 0

    def carry(self, size):
        with self._lock:
            self.carried += size
            if not self.rate:
                return
            self._free_at = max(self._free_at, time.monotonic() - 0.01) + size / self.rate
            wait = self._free_at - time.monotonic()
        time.sleep(max(0, wait))


class Link:
    """`rate` is in bytes a second, each way."""

    def __init__(self, far_port, rate=None):
        self._far_port, self.port = far_port, free_port()
        self.up, self.down = _Direction(rate), _Direction(rate)
        self._listener = socket.create_server(("127.0.0.1", self.port), backlog=256)
        self._open, self._cut_until = set(), 0

    def cut(self, seconds):
        self._cut_until = time.monotonic() + seconds
        for end in list(self._open):
            _hang_up(end)

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        self.cut(float("inf"))

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._far_port)) as far:
            self._open.add(near)
            if time.monotonic() > self._cut_until:
                back = threading.Thread(target=_pump, args=[far, near, self.down], daemon=True)
                back.start()
                _pump(near, far, self.up)
                back.join()
        self._open.discard(near)


def _pump(source, sink, direction):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(_CHUNK):
            direction.carry(len(data))
            sink.sendall(data)
    _hang_up(source)
    _hang_up(sink)


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)

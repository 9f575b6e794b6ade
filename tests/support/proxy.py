"""A loopback proxy in front of the test store. It counts S3 requests and bytes, and breaks the chosen ones."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.servers import free_port, wait_until

_CHUNK = 2**20
OPERATIONS = {
    ("GET", "session"): "CreateSession",
    ("GET", "list-type"): "ListObjects",
    ("GET", "uploads"): "ListMultipartUploads",
    ("GET", "uploadId"): "ListParts",
    ("GET", None): "GetObject",
    ("HEAD", None): "HeadObject",
    ("PUT", "uploadId"): "UploadPart",
    ("PUT", None): "PutObject",
    ("POST", "uploads"): "CreateMultipartUpload",
    ("POST", "uploadId"): "CompleteMultipartUpload",
    ("DELETE", "uploadId"): "AbortMultipartUpload",
    ("DELETE", None): "DeleteObject",
}
_ACTIONS = {
    "hold": "keep the request from the store until the rule is lifted",
    "hold_reply": "let the store act, and keep its reply until the rule is lifted",
    "fail": "answer 503 without asking the store",
    "cut": "send half of the reply's body, and hang up",
    "drop_reply": "let the store act, and hang up",
    "in_turn": "pass requests on one at a time, and none whose sender has died, so that none arrives late",
}


class Rule:
    def __init__(self, action, operation, containing, times, skip):
        assert action in _ACTIONS
        assert operation in (None, *OPERATIONS.values())
        self.action, self._operation, self._containing = action, operation, containing
        self._times, self._skip = times, skip
        self.lifted = threading.Event()
        self.hits = self.served = 0  # `served` counts the hits that the proxy is done with

    def takes(self, operation, path):
        if self.lifted.is_set() or self.hits == self._times:
            return False
        if self._operation not in (None, operation) or self._containing not in path:
            return False
        self._skip -= 1
        return self._skip < 0

    def wait(self, hits=1):
        wait_until(lambda: self.hits >= hits, f"{self._operation or 'a request'} of {self._containing!r}")

    def lift(self):
        """Held requests go on, even those whose sender has died, as they would on a slow network."""
        self.lifted.set()
        wait_until(lambda: self.served >= self.hits, "the held requests")


class Proxy:
    """`requests` counts by operation. `downloaded` and `uploaded` are bytes of bodies. `delay` is added latency."""

    def __init__(self, store_url, delay=0):
        self.store, self.delay = urlsplit(store_url).netloc, delay
        self.lock, self.turn = threading.Lock(), threading.Lock()
        self._rules = []
        self.reset()
        self._server = _Server(("127.0.0.1", free_port()), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def on(self, action, operation=None, containing="", times=1, skip=0):
        """Apply `action` to `times` requests (None for all) whose path has `containing`, after the first `skip`."""
        self._rules.append(rule := Rule(action, operation, containing, times, skip))
        return rule

    def reset(self):
        rules, self._rules = self._rules, []
        for rule in rules:
            rule.lifted.set()
        self.requests, self.downloaded, self.uploaded = Counter(), 0, 0

    def admit(self, operation, path, size):
        with self.lock:
            self.requests[operation] += 1
            self.uploaded += size
            rule = next((rule for rule in self._rules if rule.takes(operation, path)), None)
            if rule and rule.action != "hold_reply":  # which is a hit only once the store has acted
                rule.hits += 1
            return rule

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        for rule in self._rules:
            rule.lifted.set()
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.proxy = self.server.proxy
        self.upstream = HTTPConnection(self.proxy.store, timeout=120)
        with suppress(OSError, HTTPException):  # tests kill senders at any moment
            super().handle()
        self.upstream.close()

    def log_message(self, *_):
        pass

    def serve(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionError
        query = parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        kind = next((name for name in ("list-type", "uploads", "uploadId") if name in query), None)
        rule = self.proxy.admit(OPERATIONS.get((self.command, kind), self.command), unquote(self.path), size)
        time.sleep(self.proxy.delay)
        try:
            self._act(rule, body)
        finally:
            if rule:
                with self.proxy.lock:
                    rule.served += 1

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def _act(self, rule, body):
        action = rule and rule.action
        if action == "fail":
            problem = b"" if self.command == "HEAD" else b"<Error><Code>SlowDown</Code></Error>"
            self._start_reply(503, [("Content-Length", len(problem))])
            self.wfile.write(problem)
            return
        if action == "in_turn":
            with self.proxy.turn:
                self._require_sender()
                self._act(None, body)
            return
        if action == "hold":
            rule.lifted.wait()
        # The Host header stays as it is, because the signature covers it.
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        self.upstream.request(self.command, self.path, body or None, headers)
        reply = self.upstream.getresponse()
        if action == "hold_reply":
            with self.proxy.lock:
                rule.hits += 1
            rule.lifted.wait()
        if action != "drop_reply":
            self._relay(reply, half=action == "cut")
        if action in ("cut", "drop_reply"):
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    def _require_sender(self):
        with suppress(BlockingIOError):
            if not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                raise ConnectionError

    def _relay(self, reply, half):
        headers = [(name, value) for name, value in reply.getheaders() if name.lower() != "transfer-encoding"]
        if reply.length is None:
            chunks = [reply.read()]
            headers.append(("Content-Length", size := len(chunks[0])))
        else:
            size, chunks = reply.length, iter(lambda: reply.read(_CHUNK), b"")
        self._start_reply(reply.status, headers)
        left = size // 2 if half else size
        for chunk in chunks:
            chunk = chunk[:left]
            left -= len(chunk)
            with self.proxy.lock:
                self.proxy.downloaded += len(chunk)
            self.wfile.write(chunk)

    def _start_reply(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

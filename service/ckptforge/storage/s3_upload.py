"""Multipart uploads in equal parts, sent in parallel from a fixed amount of memory."""

import base64
import hashlib
import io
import mmap
import threading
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from ckptforge.errors import ConversionError
from ckptforge.storage.s3_client import split
from ckptforge.storage.s3_faults import tolerating
from ckptforge.storage.store import Entry, Receipt, Upload

if TYPE_CHECKING:
    from ckptforge.storage.s3 import S3Store

STAMP_KEY = "ckptforge-attempt"
_PART_BYTES = 8 * 2**20
_MOST_PARTS = 10_000
_SENDERS = 16
_NO_BUFFER = memoryview(b"")
Part = dict[str, str]  # what completing the upload has to quote of it


def _is_directory_bucket(bucket: str) -> bool:
    return bucket.endswith(("--x-s3", "--xa-s3"))


def checksum(bucket: str, data: bytes | memoryview) -> dict[str, Any]:
    """Content-MD5 is the one check that other servers all enforce, and Amazon's directory buckets refuse it."""
    if _is_directory_bucket(bucket):
        return {"ChecksumCRC32": base64.b64encode(zlib.crc32(data).to_bytes(4, "big")).decode()}
    return {"ContentMD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}


class _Body(io.RawIOBase):
    """Goes out block by block, with no copy. Sent as one buffer, a whole part would have to fit in one timeout."""

    def __init__(self, data: memoryview, is_given_up: Callable[[], bool]) -> None:
        self._data, self._is_given_up = data, is_given_up
        self._position = 0

    def read(self, size: int = -1) -> Any:
        if self._is_given_up():
            raise InterruptedError
        block = self._data[self._position : None if size < 0 else self._position + size]
        self._position += len(block)
        return block

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def seekable(self) -> bool:
        return True


class PartSender:
    """Sends the parts of all uploads, holding the writer back while `memory` bytes are on their way."""

    def __init__(self) -> None:
        self.memory = 0
        self._threads = ThreadPoolExecutor(_SENDERS, "upload")
        self._room = threading.Condition()
        self._in_flight = 0
        self._idle: list[memoryview] = []

    def take_buffer(self, size: int) -> memoryview:
        """Not from malloc, which would keep freed parts for each thread that ever filled one."""
        with self._room:
            if self._idle and len(buffer := self._idle.pop()) == size:
                return buffer
        return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))

    def give_back(self, buffer: memoryview) -> None:
        with self._room:
            self._idle.append(buffer)

    def submit(self, size: int, send: Callable[[], Part]) -> Future[Part]:
        with self._room:
            # Twice the size: the writer goes on to fill another part.
            self._room.wait_for(lambda: not self._in_flight or self._in_flight + 2 * size <= self.memory)
            self._in_flight += size
        future = self._threads.submit(send)
        future.add_done_callback(lambda _: self._release(size))
        return future

    def _release(self, size: int) -> None:
        with self._room:
            self._in_flight -= size
            self._room.notify_all()


class S3Upload(Upload):
    readable_at = None

    def __init__(
        self, store: "S3Store", sender: PartSender, uri: str, size: int, attempt: str, upload_id: str | None
    ) -> None:
        self.uri, self.store = uri, store
        self._store, self._sender, self._attempt = store, sender, attempt
        self._bucket, key = split(uri)
        # Some stores want every part but the last to be the same size.
        self._part_size = max(_PART_BYTES, -(-size // _MOST_PARTS))
        self._filling, self._filled = _NO_BUFFER, 0
        self._sent: list[Part] = []
        self._sending: deque[Future[Part]] = deque()  # the parts that follow those
        self._is_for_cleanup = store.patience.has_ended
        self._quoted = ["ETag"]
        request: dict[str, Any] = {"Metadata": {STAMP_KEY: attempt}}
        if _is_directory_bucket(self._bucket):
            request["ChecksumAlgorithm"] = "CRC32"
            self._quoted.append("ChecksumCRC32")
        self.id = upload_id or store.call("write", uri, "create_multipart_upload", **request)["UploadId"]
        self._address: dict[str, Any] = {"Bucket": self._bucket, "Key": key, "UploadId": self.id}

    def write(self, data: memoryview) -> None:
        while data:
            self._filling = self._filling or self._sender.take_buffer(self._part_size)
            count = min(len(data), self._part_size - self._filled)
            self._filling[self._filled : self._filled + count] = data[:count]
            data, self._filled = data[count:], self._filled + count
            if self._filled == self._part_size:
                self._send_filling()

    def _send_filling(self) -> None:
        buffer, size = self._filling, self._filled
        self._filling, self._filled = _NO_BUFFER, 0

        def send(number: int) -> Part:
            part = self._upload_part(buffer[:size], number)
            self._sender.give_back(buffer)
            return part

        self._add_part(size, send)

    def _add_part(self, size: int, send: Callable[[int], Part]) -> None:
        while self._sending and self._sending[0].done():
            self._take_reply()  # fail now, not after another hour of reading
        self._sending.append(self._sender.submit(size, partial(send, len(self._sent) + len(self._sending) + 1)))

    def _take_reply(self) -> None:
        self._sent.append(self._sending[0].result())
        self._sending.popleft()  # only now, so that a part that has failed fails every later call

    def _upload_part(self, body: memoryview, number: int) -> Part:
        request = self._address | checksum(self._bucket, body)
        tries = count()

        def send(client: Any) -> Part:
            if self._is_given_up():
                raise ConversionError("storage_error", f"Writing {self.uri} was given up.")
            if next(tries):
                self._require_answer(client)
            stream = _Body(body, self._is_given_up) if body else b""
            reply = client.upload_part(**request, PartNumber=number, Body=stream)
            return {name: reply[name] for name in self._quoted}

        return self._store.ask("write", self.uri, send)

    def _is_given_up(self) -> bool:
        return self._store.patience.has_ended and not self._is_for_cleanup

    def _require_answer(self, client: Any) -> None:
        """A store may take a whole part before it refuses it. So in an outage, only this small request is repeated."""
        with tolerating(*range(500)):
            client.head_object(Bucket=self._bucket, Key=self._address["Key"])

    def copy(self, original: Entry) -> Receipt:
        for start in range(0, original.size, self._part_size):
            size = min(self._part_size, original.size - start)
            self._add_part(size, partial(self._copy_part, original, start, size))
        self.finish()
        return self.wait()

    def _copy_part(self, original: Entry, start: int, size: int, number: int) -> Part:
        bucket, key = split(original.uri)
        request = {"UploadId": self.id, "CopySource": {"Bucket": bucket, "Key": key}, "PartNumber": number}
        if size < original.size:  # Amazon takes no range of a small object
            request["CopySourceRange"] = f"bytes={start}-{start + size - 1}"

        if copied := self._store.call("write", self.uri, "upload_part_copy", 400, 501, **request):  # GCS cannot
            return {name: copied["CopyPartResult"][name] for name in self._quoted}
        body = self._sender.take_buffer(self._part_size)[:size]
        self._store.read_into(original, start, [body])
        return self._upload_part(body, number)

    def finish(self) -> None:
        if self._filled or not (self._sent or self._sending):
            self._send_filling()

    def wait(self) -> Receipt:
        while self._sending:
            self._take_reply()
        return Receipt(self.id, self._attempt, self._sent)

    def stop(self) -> None:
        self._filling, self._filled = _NO_BUFFER, 0
        wait([part for part in self._sending if not part.cancel()])

"""Multipart uploads in equal parts, sent in parallel from a fixed amount of memory."""

import base64
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TYPE_CHECKING

from botocore.exceptions import BotoCoreError, ClientError

from ckptforge.storage.s3_client import coded, error_name, split, status
from ckptforge.storage.store import Upload

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_PART_BYTES = 8 * 2**20
_MOST_PARTS = 10_000
_SENDERS = 16
_ATTEMPT_KEY = "ckptforge-attempt"


def content_md5(data: bytes | bytearray) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


class PartSender:
    """Sends the parts of all uploads, holding the writer back while `memory` bytes are on their way."""

    def __init__(self) -> None:
        self.memory = 0
        self._threads = ThreadPoolExecutor(_SENDERS, "upload")
        self._room = threading.Condition()
        self._in_flight = 0

    def submit(self, size: int, send: Callable[[], str]) -> Future[str]:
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
    def __init__(self, client: "S3Client", sender: PartSender, uri: str, size: int, attempt: str) -> None:
        self.uri = uri
        self._client, self._sender, self._attempt = client, sender, attempt
        self._bucket, self._key = split(uri)
        # Some stores want every part but the last to be the same size.
        self._part_size = max(_PART_BYTES, -(-size // _MOST_PARTS))
        self._filling = bytearray()
        self._parts: list[Future[str]] = []
        self._checked = 0
        reply = client.create_multipart_upload(Bucket=self._bucket, Key=self._key, Metadata={_ATTEMPT_KEY: attempt})
        self.id = reply["UploadId"]
        self._may_have_twins = reply["ResponseMetadata"]["RetryAttempts"] > 0

    def write(self, data: memoryview) -> None:
        while data:
            room = self._part_size - len(self._filling)
            self._filling += data[:room]
            data = data[room:]
            if len(self._filling) == self._part_size:
                self._send()

    def _send(self) -> None:
        while self._checked < len(self._parts) and self._parts[self._checked].done():
            self._parts[self._checked].result()  # fail now, not after another hour of reading
            self._checked += 1
        body, self._filling = self._filling, bytearray()
        number = len(self._parts) + 1
        self._parts.append(self._sender.submit(len(body), lambda: self._upload_part(number, body)))

    def _upload_part(self, number: int, body: bytearray) -> str:
        with coded("write", self.uri):
            reply = self._client.upload_part(
                Bucket=self._bucket,
                Key=self._key,
                UploadId=self.id,
                PartNumber=number,
                Body=body,  # type: ignore[arg-type]  # a bytearray goes out with no copy
                ContentMD5=content_md5(body),
            )
        return reply["ETag"]

    def finish(self) -> None:
        if self._filling or not self._parts:
            self._send()

    def wait(self) -> None:
        for part in self._parts:
            part.result()

    def complete(self) -> None:
        with coded("complete", self.uri):
            try:
                self._client.complete_multipart_upload(
                    Bucket=self._bucket,
                    Key=self._key,
                    UploadId=self.id,
                    MultipartUpload={
                        "Parts": [{"PartNumber": n, "ETag": part.result()} for n, part in enumerate(self._parts, 1)]
                    },
                )
            except ClientError as error:
                # When a reply is lost, the retry finds no upload although the first try worked.
                if error_name(error) != "NoSuchUpload" or not self._is_stored():
                    raise
        if self._may_have_twins:
            self._abort_twins()

    def _abort_twins(self) -> None:
        """A try whose reply was lost opened an upload too. Only now is it sure that no newer attempt owns one."""
        with suppress(BotoCoreError, ClientError):  # the file is stored, and a lifecycle rule gets what this misses
            for upload in self._client.list_multipart_uploads(Bucket=self._bucket, Prefix=self._key).get("Uploads", []):
                if upload["Key"] == self._key:
                    self._client.abort_multipart_upload(Bucket=self._bucket, Key=self._key, UploadId=upload["UploadId"])

    def _is_stored(self) -> bool:
        try:
            head = self._client.head_object(Bucket=self._bucket, Key=self._key)
        except ClientError as error:
            if status(error) == 404:
                return False
            raise
        return {key.lower(): value for key, value in head["Metadata"].items()}.get(_ATTEMPT_KEY) == self._attempt

    def stop(self) -> None:
        self._filling = bytearray()
        wait([part for part in self._parts if not part.cancel()])

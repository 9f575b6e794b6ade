"""Objects in an S3-compatible store."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from botocore.exceptions import ClientError, IncompleteReadError, ReadTimeoutError, ResponseStreamingError
from urllib3.exceptions import HTTPError

from ckptforge.errors import ConversionError
from ckptforge.storage.s3_client import coded, error_name, make_client, split, status
from ckptforge.storage.s3_upload import PartSender, S3Upload, content_md5
from ckptforge.storage.store import Entry, Listing, Upload, WritableStore, source_changed

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_BROKEN_BODY = (ResponseStreamingError, IncompleteReadError, ReadTimeoutError, HTTPError, OSError)
_TRIES_WITHOUT_PROGRESS = 5
_SLICE_BYTES = 2**20  # a larger `readinto` makes a hidden copy of its whole size


class S3Store(WritableStore):
    remote = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._client: S3Client | None = None
        self._sender = PartSender()

    @property
    def client(self) -> "S3Client":
        with self._lock:
            self._client = self._client or make_client()
            return self._client

    def stat(self, uri: str) -> Entry | None:
        bucket, key = split(uri)
        if not key:
            return None
        with coded("read", uri):
            try:
                head = self.client.head_object(Bucket=bucket, Key=key)
            except ClientError as error:
                if status(error) == 404:
                    return None
                raise
        is_folder = "directory" in head.get("ContentType", "") or "ETag" not in head
        return None if is_folder else Entry(uri, head["ContentLength"], head["ETag"].strip('"'))

    def children(self, uri: str) -> Listing | None:
        bucket, key = split(uri)
        prefix = f"{key}/" if key else ""  # with the slash, checkpoint-5 does not list checkpoint-50
        files, folders, exists = {}, set(), not key
        with coded("list", uri):
            try:
                pages = self.client.get_paginator("list_objects_v2")
                for page in pages.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/"):
                    folders |= {item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", [])}
                    for item in page.get("Contents", []):
                        exists, name = True, item["Key"][len(prefix) :]
                        if name and "/" not in name and not name.endswith("_$folder$"):  # else a folder marker
                            files[name] = Entry(f"{uri}/{name}", item["Size"], item["ETag"].strip('"'))
            except ClientError as error:
                if error_name(error) == "NoSuchBucket":
                    return None
                raise
        if not (exists or folders):
            return None
        real_files = {name: files[name] for name in sorted(files) if files[name].size or name not in folders}
        return Listing(real_files, sorted(folders - {"", ".", ".."}))

    def read_into(self, entry: Entry, offset: int, buffers: Sequence[memoryview]) -> None:
        pending = deque(buffers)
        stop = offset + sum(map(len, buffers))
        fruitless = 0
        # botocore retries a request, but never a body that breaks off.
        while pending:
            with coded("read", entry.uri):
                count = self._read_some(entry, offset, stop, pending)
            offset += count
            fruitless = 0 if count else fruitless + 1
            if fruitless == _TRIES_WITHOUT_PROGRESS:
                raise ConversionError("storage_error", f"Could not read {entry.uri}: the reply keeps breaking off.")
            time.sleep(0.1 * fruitless**2)

    def _read_some(self, entry: Entry, offset: int, stop: int, pending: deque[memoryview]) -> int:
        bucket, key = split(entry.uri)
        span = f"{offset}-{stop - 1}"
        try:
            reply = self.client.get_object(Bucket=bucket, Key=key, Range=f"bytes={span}", IfMatch=f'"{entry.version}"')
        except ClientError as error:
            if status(error) in (404, 412, 416):
                raise source_changed(entry.uri) from error
            raise
        total = 0
        with closing(reply["Body"]) as body:
            if reply.get("ETag", entry.version).strip('"') != entry.version:
                raise source_changed(entry.uri)
            whole = offset == 0 and reply["ContentLength"] == stop == entry.size
            if not whole and reply.get("ContentRange") != f"bytes {span}/{entry.size}":
                raise ConversionError("storage_error", f"The store sent another range of {entry.uri} than was asked.")
            try:
                while pending and (count := body.readinto(pending[0][:_SLICE_BYTES])):  # type: ignore[arg-type]
                    total += count
                    if rest := pending.popleft()[count:]:
                        pending.appendleft(rest)
            except _BROKEN_BODY:
                pass  # the caller asks for the rest
        return total

    def begin(self, uri: str, size: int, attempt: str, memory: int) -> Upload:
        self._sender.memory = memory
        with coded("write", uri):
            return S3Upload(self.client, self._sender, uri, size, attempt)

    def abort(self, uri: str, upload_id: str) -> None:
        bucket, key = split(uri)
        with coded("abort the upload of", uri):
            try:
                self.client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=upload_id)
            except ClientError as error:
                if status(error) != 404:
                    raise

    def open_uploads(self, folder: str) -> list[tuple[str, str]]:
        bucket, key = split(folder)
        found = []
        with coded("list uploads in", folder):
            try:
                pages = self.client.get_paginator("list_multipart_uploads")
                for page in pages.paginate(Bucket=bucket, Prefix=f"{key}/" if key else ""):
                    found += [(f"s3://{bucket}/{item['Key']}", item["UploadId"]) for item in page.get("Uploads", [])]
            except ClientError as error:
                if status(error) not in (403, 404, 501):  # listing is a bonus: recorded ids do the fencing
                    raise
        return found

    def put(self, uri: str, data: bytes, *, only_new: bool = False) -> None:
        bucket, key = split(uri)
        with coded("write", uri):
            if only_new:
                try:
                    self.client.put_object(
                        Bucket=bucket, Key=key, Body=data, ContentMD5=content_md5(data), IfNoneMatch="*"
                    )
                    return
                except ClientError as error:
                    if status(error) in (409, 412):
                        return
                    if status(error) != 501:  # a store without conditional writes still takes the plain one
                        raise
            self.client.put_object(Bucket=bucket, Key=key, Body=data, ContentMD5=content_md5(data))

    def delete(self, uri: str) -> None:
        bucket, key = split(uri)
        with coded("remove", uri):
            try:
                self.client.delete_object(Bucket=bucket, Key=key)
            except ClientError as error:
                if status(error) != 404:
                    raise

    def sync_folder(self, uri: str) -> None:
        """A store's reply already means that the change is durable."""

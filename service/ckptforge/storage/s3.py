"""Objects in an S3-compatible store."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from botocore.exceptions import ClientError, IncompleteReadError, ReadTimeoutError, ResponseStreamingError
from urllib3.exceptions import HTTPError

from ckptforge.errors import ConversionError
from ckptforge.storage.patience import PassingFault, Patience
from ckptforge.storage.s3_client import make_client, presigned_url, split
from ckptforge.storage.s3_faults import ask, error_name, status, tolerating
from ckptforge.storage.s3_profiles import profile_of
from ckptforge.storage.s3_upload import STAMP_KEY, PartSender, S3Upload, checksum
from ckptforge.storage.store import Entry, Listing, Receipt, Upload, WritableStore, source_changed

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")
_BROKEN_BODY = (ResponseStreamingError, IncompleteReadError, ReadTimeoutError, HTTPError, OSError)
_SLICE_BYTES = 2**20  # a larger `readinto` makes a hidden copy of its whole size


class S3Store(WritableStore):
    remote, commits_by = True, "completion"
    request_lifetime = 3600  # a signature is good for 15 minutes, and each machine's clock may be as far off

    def __init__(self, patience: Patience) -> None:
        self.patience = patience
        self._lock = threading.Lock()
        self._clients: dict[str | None, S3Client] = {}  # by profile
        self._sender = PartSender()

    def ask(self, action: str, uri: str, request: Callable[["S3Client"], T]) -> T:
        return ask(self.patience, action, uri, lambda: request(self._client_for(uri)))

    def call(self, action: str, uri: str, operation: str, *tolerated: int | str, **fields: Any) -> Any:
        """One operation on one object. Its reply is empty where it was refused with a tolerated status or name."""
        bucket, key = split(uri)

        def request(client: "S3Client") -> Any:
            with tolerating(*tolerated):
                return getattr(client, operation)(Bucket=bucket, Key=key, **fields)
            return {}

        return self.ask(action, uri, request)

    def _client_for(self, uri: str) -> "S3Client":
        profile = profile_of(uri)
        with self._lock:
            if profile not in self._clients:
                self._clients[profile] = make_client(profile)
            return self._clients[profile]

    def stat(self, uri: str) -> Entry | None:
        return self._head(uri)[0]

    def stamped(self, uri: str, stamp: str) -> Entry | None:
        entry, found = self._head(uri)
        return entry if found == stamp else None

    def _head(self, uri: str) -> tuple[Entry | None, str | None]:
        head = self.call("read", uri, "head_object", 404) if split(uri)[1] else {}
        if "directory" in head.get("ContentType", "") or "ETag" not in head:
            return None, None
        metadata = {name.lower(): value for name, value in head["Metadata"].items()}
        return Entry(uri, head["ContentLength"], head["ETag"].strip('"')), metadata.get(STAMP_KEY)

    def children(self, uri: str) -> Listing | None:
        return self.ask("list", uri, lambda client: _list(client, uri))

    def read_into(self, entry: Entry, offset: int, buffers: Sequence[memoryview]) -> None:
        pending = deque(buffers)
        stop = offset + sum(map(len, buffers))
        while pending:  # a body that breaks off after some bytes is asked for again from there, with a new deadline
            self.ask("read", entry.uri, lambda client: _read_some(client, entry, stop, pending))

    def begin(self, uri: str, size: int, attempt: str, memory: int, upload_id: str | None = None) -> Upload:
        self._sender.memory = max(memory, self._sender.memory)
        return S3Upload(self, self._sender, uri, size, attempt, upload_id)

    def holds(self, uri: str, receipt: Receipt) -> bool:
        def request(client: "S3Client") -> bool:
            bucket, key = split(uri)
            with tolerating(404):
                with tolerating(403, 501):  # completing it then gives the answer
                    listed = client.list_parts(Bucket=bucket, Key=key, UploadId=receipt.upload_id, MaxParts=1)
                    return bool(listed.get("Parts"))
                return True
            return False

        return self.ask("read the upload of", uri, request) or self.stamped(uri, receipt.stamp) is not None

    def complete(self, uri: str, receipt: Receipt) -> bool:
        parts = [{"PartNumber": number, **part} for number, part in enumerate(receipt.parts, 1)]
        upload = {"UploadId": receipt.upload_id, "MultipartUpload": {"Parts": parts}}
        self.call("complete", uri, "complete_multipart_upload", "NoSuchUpload", "InvalidPart", **upload)
        # The reply proves nothing. After a lost one, the retry finds no upload although the first try worked.
        # And Amazon reports success, but shows no object, if the key was deleted after the upload was opened.
        return self.stamped(uri, receipt.stamp) is not None

    def abort(self, uri: str, upload_id: str) -> None:
        self.call("abort the upload of", uri, "abort_multipart_upload", 404, UploadId=upload_id)

    def open_uploads(self, folder: str) -> list[tuple[str, str]]:
        bucket, key = split(folder)

        def request(client: "S3Client") -> list[tuple[str, str]]:
            pages = client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=key and f"{key}/")
            with tolerating(403, 404, 501):  # listing is a bonus: recorded ids do the fencing
                uploads = (item for page in pages for item in page.get("Uploads", []))
                return [(f"s3://{bucket}/{item['Key']}", item["UploadId"]) for item in uploads]
            return []

        return self.ask("list uploads in", folder, request)

    def put(self, uri: str, data: bytes, *, only_new: bool = False) -> None:
        bucket, key = split(uri)
        request = {"Bucket": bucket, "Key": key, "Body": data, **checksum(bucket, data)}
        condition = {"IfNoneMatch": "*"} if only_new else {}
        self.ask("write", uri, lambda client: _conditionally(client.put_object, request, condition))

    def delete(self, uri: str, version: str | None = None) -> None:
        bucket, key = split(uri)
        # Looked at first as well, since many stores ignore the condition.
        if version and ((entry := self.stat(uri)) is None or entry.version != version):
            return

        def request(client: "S3Client") -> None:
            with tolerating(404):
                condition = {"IfMatch": f'"{version}"'} if version else {}
                _conditionally(client.delete_object, {"Bucket": bucket, "Key": key}, condition)

        self.ask("remove", uri, request)

    def delete_tree(self, uri: str) -> None:
        self.for_each(lambda upload: self.abort(*upload), self.open_uploads(uri))
        self.for_each(lambda name: self.delete(f"{uri}/{name}"), self.names_under(uri))

    def link(self, uri: str, public_endpoint: str | None, seconds: int) -> str:
        return presigned_url(uri, public_endpoint, seconds)


def _conditionally(call: Callable[..., object], request: dict[str, Any], condition: dict[str, str]) -> None:
    """Does nothing if the condition fails. A store that refuses conditions gets the plain request."""
    try:
        call(**request, **condition)
    except ClientError as error:
        if condition and (status(error) == 501 or error_name(error) in ("NotImplemented", "InvalidArgument")):
            call(**request)
        elif status(error) != 412:
            raise


def _list(client: "S3Client", uri: str) -> Listing | None:
    bucket, key = split(uri)
    prefix = f"{key}/" if key else ""  # with the slash, checkpoint-5 does not list checkpoint-50
    files, folders, exists = {}, set(), False
    with tolerating("NoSuchBucket"):
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, Delimiter="/"):
            folders |= {item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", [])}
            for item in page.get("Contents", []):
                exists, name = True, item["Key"][len(prefix) :]
                if name and "/" not in name and not name.endswith("_$folder$"):  # else a folder marker
                    files[name] = Entry(f"{uri}/{name}", item["Size"], item["ETag"].strip('"'))
        exists = exists or not key
    if not (exists or folders):
        return None
    real_files = {name: files[name] for name in sorted(files) if files[name].size or name not in folders}
    return Listing(real_files, sorted(folders - {"", ".", ".."}))


def _read_some(client: "S3Client", entry: Entry, stop: int, pending: deque[memoryview]) -> None:
    """Fill buffers until the reply ends or breaks off. Raises unless that got somewhere."""
    bucket, key = split(entry.uri)
    wanted = sum(map(len, pending))
    span = f"{stop - wanted}-{stop - 1}"
    try:
        reply = client.get_object(Bucket=bucket, Key=key, Range=f"bytes={span}", IfMatch=f'"{entry.version}"')
    except ClientError as error:
        if status(error) in (404, 412, 416):
            raise source_changed(entry.uri) from error
        raise
    with closing(reply["Body"]) as body:
        if reply.get("ETag", entry.version).strip('"') != entry.version:
            raise source_changed(entry.uri)
        whole = reply["ContentLength"] == wanted == entry.size
        if not whole and reply.get("ContentRange") != f"bytes {span}/{entry.size}":
            raise ConversionError("storage_error", f"The store sent another range of {entry.uri} than was asked.")
        with suppress(*_BROKEN_BODY):
            while pending and (count := body.readinto(pending[0][:_SLICE_BYTES])):  # type: ignore[arg-type]
                if rest := pending.popleft()[count:]:
                    pending.appendleft(rest)
    if sum(map(len, pending)) == wanted:
        raise PassingFault(f"Could not read {entry.uri}: the reply keeps breaking off.")

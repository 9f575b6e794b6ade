"""An S3 store in memory, on loopback, that keeps the rules which real stores document and SeaweedFS does not have.

Sources: [mpu] Amazon S3 User Guide, "Uploading and copying objects using multipart upload"; [api] Amazon S3 API
Reference, under the operation's name; [gcs] Google Cloud Storage's XML API reference.
"""

import base64
import hashlib
import re
import threading
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from uuid import uuid4
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tests.support.proxy import OPERATIONS


class Refusal(Exception):
    """Raised by a rule or by a test's hook, and sent as the reply."""

    def __init__(self, status, name, message=""):
        self.status, self.name, self.message = status, name, message


@dataclass(frozen=True)
class Stored:
    data: bytes
    etag: str
    metadata: dict = field(default_factory=dict)
    archived: bool = False


@dataclass
class OpenUpload:
    key: str
    metadata: dict
    parts: dict = field(default_factory=dict)
    overtaken: bool = False


@dataclass
class Request:
    operation: str
    bucket: str
    key: str
    query: dict
    headers: dict
    body: bytes

    @property
    def changes_something(self):
        return not self.operation.startswith(("Get", "Head", "List"))


def _copied(uploads):
    return {upload_id: replace(upload, parts=dict(upload.parts)) for upload_id, upload in uploads.items()}


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


def _crc32(data):
    return base64.b64encode(zlib.crc32(data).to_bytes(4, "big")).decode()


def _xml(tag, *children, **fields):
    inside = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
    return f"<{tag}>{inside}{''.join(children)}</{tag}>"


class StrictS3:
    """Every bucket name leads to the same keys. `before` and `after` are called around each request."""

    def __init__(self):
        self.objects, self.uploads = {}, {}
        self.like_google = False
        self.region = "us-east-1"
        self.before = self.after = lambda request: None
        self.requests, self.received = Counter(), 0
        self.lock = threading.RLock()
        self._counting = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.store = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def put(self, key, data, **options):
        with self.lock:
            self._change(key, Stored(data, _etag(data), **options))

    def contents(self, folder):
        with self.lock:
            inside = [key for key in self.objects if key.startswith(f"{folder}/")]
            return {key.removeprefix(f"{folder}/"): self.objects[key].data for key in inside}

    def snapshot(self):
        with self.lock:
            return dict(self.objects), _copied(self.uploads)

    def restore(self, snapshot):
        with self.lock:
            self.objects, self.uploads = dict(snapshot[0]), _copied(snapshot[1])

    def receive(self, stream, size):
        blocks = []
        while size:
            if not (block := stream.read(min(size, 2**16))):
                raise ConnectionError
            blocks.append(block)
            size -= len(block)
            with self._counting:
                self.received += len(block)
        return b"".join(blocks)

    def serve(self, method, bucket, key, query, headers, body):
        """The status, headers and body of the reply."""
        kind = next((name for name in ("session", "list-type", "uploads", "uploadId") if name in query), None)
        try:
            status, headers, content = self._answer(
                Request(OPERATIONS[method, kind], bucket, key, query, headers, body)
            )
        except Refusal as refusal:
            status, headers, content = refusal.status, {}, _xml("Error", Code=refusal.name, Message=refusal.message)
        content = content.encode() if isinstance(content, str) else content
        headers = {**headers, "Content-Length": len(content), "x-amz-bucket-region": self.region}
        return status, headers, b"" if method == "HEAD" else content  # [api] HeadObject: an error has only its status

    def _answer(self, request):
        self.before(request)
        with self.lock:
            self.requests[request.operation] += 1
            self._check_region(request)
            self._check_body(request)
            reply = getattr(self, re.sub("(?=[A-Z])", "_", request.operation).lower())(request)
        self.after(request)
        return reply

    def _change(self, key, stored):
        # [mpu] A request that comes between an upload's start and its completion may take precedence: if it deletes
        # the key, the completion "might indicate a successful object creation without you ever seeing the object".
        for upload in self.uploads.values():
            upload.overtaken |= upload.key == key
        self.objects.pop(key, None)
        if stored:
            self.objects[key] = stored

    def _check_region(self, request):
        # [api] HeadBucket: any reply names the bucket's region. A signature must be for that one.
        signature = request.query.get("X-Amz-Credential") or request.headers.get("Authorization", "")
        if f"/{self.region}/" not in signature:
            raise Refusal(400, "AuthorizationHeaderMalformed")

    def _check_body(self, request):
        md5, crc = request.headers.get("Content-MD5"), request.headers.get("x-amz-checksum-crc32")
        # [api] UploadPart: "MD5 is not supported by directory buckets".
        if md5 and request.bucket.endswith("--x-s3"):
            raise Refusal(501, "NotImplemented")
        if md5 and base64.b64decode(md5) != hashlib.md5(request.body).digest():
            raise Refusal(400, "BadDigest")
        if crc and crc != _crc32(request.body):
            raise Refusal(400, "BadDigest")
        # Our own rule, so that no test passes on bytes that were sent unchecked.
        if request.body and request.operation in ("PutObject", "UploadPart") and not (md5 or crc):
            raise Refusal(400, "InvalidRequest")

    def _object(self, key):
        if key not in self.objects:
            raise Refusal(404, "NoSuchKey")
        return self.objects[key]

    def _upload(self, request):
        # [api] CompleteMultipartUpload: an upload that was aborted or completed is unknown from then on.
        if request.query["uploadId"] not in self.uploads:
            raise Refusal(404, "NoSuchUpload")
        return self.uploads[request.query["uploadId"]]

    def _create_session(self, request):
        keys = {"AccessKeyId": "id", "SecretAccessKey": "secret", "SessionToken": "token"}
        return 200, {}, _xml("CreateSessionResult", _xml("Credentials", **keys, Expiration="2100-01-01T00:00:00Z"))

    def _list_objects(self, request):
        prefix = request.query["prefix"]
        names = [key.removeprefix(prefix) for key in sorted(self.objects) if key.startswith(prefix)]
        files = {prefix + name: self.objects[prefix + name] for name in names if "/" not in name}
        items = [_xml("Contents", Key=key, Size=len(file.data), ETag=file.etag) for key, file in files.items()]
        folders = {name.partition("/")[0] for name in names if "/" in name}
        items += [_xml("CommonPrefixes", Prefix=f"{prefix}{folder}/") for folder in folders]
        return 200, {}, _xml("ListBucketResult", *items)

    def _list_multipart_uploads(self, request):
        prefix = request.query["prefix"]
        # [api] ListMultipartUploads: directory buckets take only prefixes that end in a slash.
        if request.bucket.endswith("--x-s3") and not prefix.endswith("/"):
            raise Refusal(400, "InvalidRequest")
        keys = {upload_id: upload.key for upload_id, upload in self.uploads.items() if upload.key.startswith(prefix)}
        found = [_xml("Upload", Key=key, UploadId=upload_id) for upload_id, key in keys.items()]
        return 200, {}, _xml("ListMultipartUploadsResult", *found)

    def _head_object(self, request):
        if not request.key:
            return 200, {}, b""
        stored = self._object(request.key)
        return 200, {"ETag": stored.etag, **stored.metadata}, stored.data

    def _get_object(self, request):
        stored = self._object(request.key)
        # [api] GetObject: an archived object can be listed and looked at, but not read until it is restored.
        if stored.archived:
            raise Refusal(403, "InvalidObjectState")
        if request.headers.get("If-Match", stored.etag) != stored.etag:
            raise Refusal(412, "PreconditionFailed")
        if "Range" not in request.headers:
            return 200, {"ETag": stored.etag}, stored.data
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        headers = {"ETag": stored.etag, "Content-Range": f"bytes {first}-{last}/{len(stored.data)}"}
        return 206, headers, stored.data[first : last + 1]

    def _put_object(self, request):
        # [api] PutObject: 412 if the key exists. [gcs] If-None-Match applies only to GET and HEAD.
        if "If-None-Match" in request.headers and request.key in self.objects and not self.like_google:
            raise Refusal(412, "PreconditionFailed")
        self.put(request.key, request.body)
        return 200, {"ETag": _etag(request.body)}, b""

    def _delete_object(self, request):
        # [api] DeleteObject: If-Match removes only that version. [gcs] It too applies only to GET and HEAD.
        wanted = None if self.like_google else request.headers.get("If-Match")
        if wanted and wanted != self._object(request.key).etag:
            raise Refusal(412, "PreconditionFailed")
        self._change(request.key, None)
        return 204, {}, b""

    def _create_multipart_upload(self, request):
        metadata = {name: value for name, value in request.headers.items() if name.lower().startswith("x-amz-meta-")}
        upload_id = uuid4().hex
        self.uploads[upload_id] = OpenUpload(request.key, metadata)
        return 200, {}, _xml("InitiateMultipartUploadResult", UploadId=upload_id)

    def _list_parts(self, request):
        parts = [_xml("Part", PartNumber=number) for number in self._upload(request).parts]
        return 200, {}, _xml("ListPartsResult", *parts)

    def _upload_part(self, request):
        parts, number = self._upload(request).parts, int(request.query["partNumber"])
        if "x-amz-copy-source" not in request.headers:
            parts[number] = request.body
            return 200, {"ETag": _etag(request.body), "x-amz-checksum-crc32": _crc32(request.body)}, b""
        if self.like_google:  # [gcs] Its multipart uploads have no UploadPartCopy.
            raise Refusal(501, "NotImplemented")
        data = self._object(unquote(request.headers["x-amz-copy-source"]).partition("/")[2]).data
        if span := request.headers.get("x-amz-copy-source-range"):
            if len(data) <= 5 * 2**20:  # [api] UploadPartCopy: a range only if the source is greater than 5 MB.
                raise Refusal(400, "InvalidRequest")
            first, last = map(int, re.findall(r"\d+", span))
            data = data[first : last + 1]
        parts[number] = data
        return 200, {}, _xml("CopyPartResult", ETag=_etag(data), ChecksumCRC32=_crc32(data))

    def _complete_multipart_upload(self, request):
        upload, parts = self._upload(request), []
        for listed in ElementTree.fromstring(request.body):
            part = upload.parts.get(int(listed.findtext("{*}PartNumber")))
            if part is None or _etag(part) != listed.findtext("{*}ETag"):
                raise Refusal(400, "InvalidPart")
            parts.append(part)
        # [api] CompleteMultipartUpload: each part but the last must be at least 5 MB.
        if any(len(part) < 5 * 2**20 for part in parts[:-1]):
            raise Refusal(400, "EntityTooSmall")
        # As on Amazon, the ETag follows from the parts alone, so equal files have equal ones.
        digest = hashlib.md5(b"".join(hashlib.md5(part).digest() for part in parts)).hexdigest()
        etag = f'"{digest}-{len(parts)}"'
        del self.uploads[request.query["uploadId"]]
        if not upload.overtaken:
            self._change(upload.key, Stored(b"".join(parts), etag, upload.metadata))
        return 200, {}, _xml("CompleteMultipartUploadResult", ETag=etag)

    def _abort_multipart_upload(self, request):
        self._upload(request)
        del self.uploads[request.query["uploadId"]]
        return 204, {}, b""


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # tests kill senders at any moment, and a hook may hang up with ConnectionError
            super().handle()

    def log_message(self, *_):
        pass

    def serve(self):
        store, address = self.server.store, urlsplit(self.path)
        query = dict(parse_qsl(address.query, keep_blank_values=True))
        bucket, _, key = unquote(address.path)[1:].partition("/")
        body = store.receive(self.rfile, int(self.headers.get("Content-Length", 0)))
        status, headers, content = store.serve(self.command, bucket, key, query, self.headers, body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

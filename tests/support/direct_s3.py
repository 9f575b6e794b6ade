"""A client that calls a `StrictS3` in its own thread, for tests that repeat a conversion a hundred times.

botocore still writes each request and reads each reply. Signing and sockets, which cost far more, are left out.
"""

import io
from copy import copy
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from botocore.awsrequest import HeadersDict
from botocore.exceptions import ClientError
from botocore.model import ServiceModel
from botocore.parsers import RestXMLParser
from botocore.serialize import RestXMLSerializer

from ckptforge.storage.s3_client import service_definitions


@cache
def _operation(name):
    service = ServiceModel(service_definitions().load_service_model("s3", "service-2"))
    return service.operation_model(name.title().replace("_", ""))


@cache
def _reply_shape(name, headers):
    """Without the dozens of headers that the reply lacks, which botocore would look for one by one."""
    shape, sent = copy(_operation(name).output_shape), {header.lower() for header in headers}
    if shape:
        shape.members = {
            field: member
            for field, member in shape.members.items()
            if member.serialization.get("location") != "header" or member.serialization["name"].lower() in sent
        }
    return shape


@lru_cache(1024)
def _parsed(name, status, headers, content):
    is_streamed = _operation(name).has_streaming_output and status < 300
    content = io.BytesIO(content) if is_streamed else content
    reply = {"status_code": status, "headers": HeadersDict(headers), "body": content}
    return RestXMLParser().parse(reply, _reply_shape(name, tuple(dict(headers))))


class DirectClient:
    def __init__(self, store):
        self._store = store

    def __getattr__(self, name):
        return partial(self._call, name)

    def get_paginator(self, name):
        return SimpleNamespace(paginate=lambda **fields: [self._call(name, **fields)])

    def _call(self, name, **fields):
        if original := fields.get("CopySource"):
            fields["CopySource"] = f"{original['Bucket']}/{original['Key']}"
        operation = _operation(name)
        sent = RestXMLSerializer().serialize_to_request(fields, operation)
        query = dict(parse_qsl(urlsplit(sent["url_path"]).query, keep_blank_values=True), **sent["query_string"])
        headers = {**sent["headers"], "Authorization": f"/{self._store.region}/"}
        body = sent["body"] if isinstance(sent["body"], bytes) else bytes(sent["body"].read())
        address = fields["Bucket"], fields.get("Key", ""), query
        status, headers, content = self._store.serve(sent["method"], *address, headers, body)
        parsed = _parsed(name, status, tuple(headers.items()), content)
        if status >= 300:
            raise ClientError(parsed, operation.name)
        return parsed | {"Body": io.BytesIO(content)} if operation.has_streaming_output else parsed

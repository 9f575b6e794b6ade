"""Reading request bodies, and answering polls."""

import hashlib
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from ckptforge import limits
from ckptforge.errors import ConversionError


async def read_body(request: Request) -> bytes:
    too_large = ConversionError("body_too_large", f"A request's body may have {limits.RECIPE_BYTES:,} bytes at most.")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limits.RECIPE_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ConversionError("invalid_request", "The body broke off.") from None
    return bytes(body)


def takes(schema_name: str) -> dict[str, Any]:
    """Bodies are parsed here, not by FastAPI: JSON or YAML under any content type, with the recipe's own errors."""
    schema = {"schema": {"$ref": f"#/components/schemas/{schema_name}"}}
    return {"requestBody": {"required": True, "content": {"application/json": schema, "application/yaml": schema}}}


def polled(request: Request, model: BaseModel) -> Response:
    return unless_known(request, model.model_dump_json().encode(), {"Cache-Control": "private, no-cache"})


def unless_known(request: Request, body: bytes, headers: dict[str, str], kind: str = "application/json") -> Response:
    headers = {**headers, "ETag": f'"{hashlib.blake2b(body, digest_size=12).hexdigest()}"'}
    known = {item.strip().removeprefix("W/") for item in request.headers.get("if-none-match", "").split(",")}
    return Response(None, 304, headers) if known & {headers["ETag"], "*"} else Response(body, 200, headers, kind)

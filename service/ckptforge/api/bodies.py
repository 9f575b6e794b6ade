"""Reading request bodies, and answering polls."""

import hashlib
from typing import Annotated, Any, TypeVar

from fastapi import Header, Request, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.recipe.documents import parse_document
from ckptforge.recipe.request import JobRequest
from ckptforge.recipe.validation import validate
from ckptforge.schemas.messages import listing

M = TypeVar("M", bound=BaseModel)
UNCHANGED: dict[int | str, dict[str, Any]] = {304: {"description": "The ETag in If-None-Match is current."}}
IdempotencyKey = Annotated[
    str | None, Header(max_length=255, description="A repeat gives the same answer, for as long as its job is kept.")
]


async def read_body(request: Request) -> bytes:
    if names := sorted(request.query_params):  # an ignored ?dry_run=true would delete or replace a model
        message = f"This route takes no parameter in its URL, so not {listing(names)}. Nothing was done."
        raise ConversionError("invalid_request", f"{message} /openapi.json has the fields of its body, if any.")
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


async def refuse_options(request: Request) -> None:
    """For a route that has none, and may destroy a model."""
    if (await read_body(request)).strip() not in (b"", b"{}"):
        raise ConversionError("invalid_request", "This route takes no body. Nothing was done.")


def fields_in(body: bytes, model: type[M]) -> M:
    return validate(model, parse_document(body if body.strip() else "{}"))


def job_request(body: bytes) -> JobRequest:
    document = parse_document(body)
    if isinstance(document, dict) and "source" in document and "recipe" not in document:
        raise ConversionError("invalid_recipe", 'The recipe goes under a key of its own: {"recipe": {"source": ...}}.')
    return validate(JobRequest, document)


def accepted(made: BaseModel, location: str, created: bool) -> Response:
    return Response(made.model_dump_json(), 202 if created else 200, {"Location": location}, "application/json")


def takes(schema_name: str, *, required: bool = True) -> dict[str, Any]:
    """Bodies are parsed here, not by FastAPI: JSON or YAML under any content type, with the recipe's own errors."""
    schema = {"schema": {"$ref": f"#/components/schemas/{schema_name}"}}
    return {"requestBody": {"required": required, "content": {"application/json": schema, "application/yaml": schema}}}


def polled(request: Request, model: BaseModel) -> Response:
    return unless_known(request, model.model_dump_json().encode(), {"Cache-Control": "private, no-cache"})


def unless_known(request: Request, body: bytes, headers: dict[str, str], kind: str = "application/json") -> Response:
    headers = {**headers, "ETag": f'"{hashlib.blake2b(body, digest_size=12).hexdigest()}"'}
    known = {item.strip().removeprefix("W/") for item in request.headers.get("if-none-match", "").split(",")}
    return Response(None, 304, headers) if known & {headers["ETag"], "*"} else Response(body, 200, headers, kind)

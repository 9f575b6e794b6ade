"""Every error as an RFC 9457 problem with a `code`."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ckptforge.errors import ConversionError
from ckptforge.ledger.records import storable
from ckptforge.recipe.validation import InvalidDocument
from ckptforge.schemas.jobs import FieldFault, Problem

MEDIA_TYPE = "application/problem+json"
_STATUS_BY_CODE = {
    "unauthorized": 401,
    "invalid_link": 401,
    "access_denied": 403,
    "not_found": 404,
    "not_finished": 409,
    "output_busy": 409,
    "output_changed": 409,
    "link_expired": 410,
    "output_gone": 410,
    "body_too_large": 413,
    "queue_full": 429,
    "internal_error": 500,
    "storage_error": 503,
    "unavailable": 503,
}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "30"}, 503: {"Retry-After": "2"}}


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def problem(error: ConversionError, status: int | None = None, headers: Mapping[str, str] | None = None) -> Response:
    status = status or _STATUS_BY_CODE.get(error.code, 422)
    faults = error.faults if isinstance(error, InvalidDocument) else []
    body = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=storable(error.message),
        code=error.code,
        retryable=error.retryable,
        errors=[FieldFault(pointer=storable(fault.pointer), detail=storable(fault.detail)) for fault in faults] or None,
    )
    return Response(
        body.model_dump_json(exclude_none=True), status, headers or _HEADERS_BY_STATUS.get(status), MEDIA_TYPE
    )


def install(app: FastAPI) -> None:
    @app.exception_handler(ConversionError)
    async def refused(request: Request, error: ConversionError) -> Response:
        return problem(error)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> Response:
        # FastAPI's own reply repeats the input, which may hold a secret.
        faults = ((finding["loc"][1], finding["msg"].removeprefix("Value error, ")) for finding in error.errors())
        detail = " ".join(f"{name}: {fault}." for name, fault in faults)
        return problem(ConversionError("invalid_request", detail))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).phrase.lower().replace(" ", "_")
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}. /openapi.json lists the routes."
        return problem(ConversionError(code, message), error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        return problem(ConversionError("internal_error", "The service failed unexpectedly. Its log says more."))

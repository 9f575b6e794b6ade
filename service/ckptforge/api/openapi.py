"""The OpenAPI document, with the schemas that FastAPI does not see for itself."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from ckptforge.api.problems import Problem
from ckptforge.jobs import JobRequest

_WEBHOOK = {
    "post": {
        "summary": "A job has ended",
        "description": "Sent to `webhook_url`, with Standard Webhooks headers. Answer 2xx, or 410 to stop retries.",
        "requestBody": {
            "content": {
                "application/json": {
                    "schema": {
                        "type": "object",
                        "required": ["type", "timestamp", "data"],
                        "properties": {
                            "type": {"enum": ["job.succeeded", "job.failed", "job.canceled"]},
                            "timestamp": {"type": "string", "format": "date-time"},
                            "data": {"$ref": "#/components/schemas/Job"},
                        },
                    }
                }
            }
        },
        "responses": {"2XX": {"description": "Received."}},
    }
}


def describe(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema is None:
        document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
        _, schemas = models_json_schema(
            [(JobRequest, "validation"), (Problem, "validation")], ref_template="#/components/schemas/{model}"
        )
        document["components"]["schemas"] |= schemas["$defs"]
        app.openapi_schema = {**document, "webhooks": {"job.finished": _WEBHOOK}}
    return app.openapi_schema

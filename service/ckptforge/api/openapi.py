"""The OpenAPI document, with the schemas that FastAPI does not see for itself."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from ckptforge.recipe.request import JobRequest
from ckptforge.schemas.jobs import Problem, Webhook
from ckptforge.schemas.outputs import PruneRequest, ShareRequest

_SCHEMAS = "#/components/schemas/{model}"
_WEBHOOK = {
    "post": {
        "summary": "A job has ended",
        "description": "Sent to `webhook_url`, with Standard Webhooks headers. Answer 2xx, or 410 to stop retries.",
        "requestBody": {"content": {"application/json": {"schema": {"$ref": _SCHEMAS.format(model="Webhook")}}}},
        "responses": {"2XX": {"description": "Received."}},
    }
}


def describe(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema is None:
        document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
        bodies = (JobRequest, PruneRequest, ShareRequest, Problem)
        _, taken = models_json_schema([(body, "validation") for body in bodies], ref_template=_SCHEMAS)
        _, sent = models_json_schema([(Webhook, "serialization")], ref_template=_SCHEMAS)
        document["components"]["schemas"] |= taken["$defs"] | {"Webhook": sent["$defs"]["Webhook"]}
        app.openapi_schema = {**document, "webhooks": {"job.finished": _WEBHOOK}}
    return app.openapi_schema

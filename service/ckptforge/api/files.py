"""Downloading the files that a job wrote."""

import time
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import RedirectResponse

from ckptforge.api.access import Bearer, TheCaller, TheJob, authenticate
from ckptforge.api.callers import Caller
from ckptforge.api.links import sign, signer_of
from ckptforge.api.problems import documented
from ckptforge.api.service import TheService
from ckptforge.api.stored import StoredOutput
from ckptforge.api.streams import download_of
from ckptforge.schemas.jobs import Link

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["files"], responses=documented(401, 403, 404, 409, 410, 422, 503))

_LINK_SECONDS = 300
_BYTES: dict[str, Any] = {"content": {"application/octet-stream": {}}}


async def _key_or_link(
    request: Request,
    service: TheService,
    bearer: Bearer,
    job_id: str,
    name: str,
    expires: Annotated[int, Query(description="From a signed link.")] = 0,
    signature: Annotated[str, Query(description="From a signed link.")] = "",
) -> Caller:
    signer = signer_of(service, signature, expires, "download", job_id, name)
    return signer or await authenticate(request, service, bearer)


@router.get(
    "/files/{name:path}",
    response_class=Response,
    responses={200: _BYTES, 206: _BYTES, 307: {"description": "To a presigned URL."}, 416: {}},
)
def download_file(
    job_id: str, name: str, request: Request, service: TheService, caller: Annotated[Caller, Depends(_key_or_link)]
) -> Response:
    """A file that the manifest names, or the manifest. Range is honoured; a bucket's file is a redirect."""
    file = StoredOutput(service, caller, service.job(caller, job_id)).files([name], "trust")[name]
    if link := file.store.link(file.uri, service.settings.s3_public_url, _LINK_SECONDS):
        return RedirectResponse(link)
    return download_of(request, [file], file.name, job_id)


@router.get("/links/{name:path}")
def link_to_file(job: TheJob, name: str, service: TheService, caller: TheCaller) -> Link:
    """A short-lived link to a file, for a browser, which cannot send an API key with a download."""
    StoredOutput(service, caller, job).files([name], "trust")
    expires = int(time.time()) + _LINK_SECONDS
    query = f"expires={expires}&signature={sign(service, caller, expires, 'download', job.id, name)}"
    return Link(url=f"/v1/jobs/{job.id}/files/{quote(name)}?{query}", expires_at=datetime.fromtimestamp(expires, UTC))

"""Downloading the files that a job wrote."""

import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from ckptforge.api.access import Bearer, authenticate, link_is_valid, link_signature
from ckptforge.api.problems import documented
from ckptforge.api.service import Service, TheService
from ckptforge.errors import ConversionError, tolerating
from ckptforge.publication.target import Target
from ckptforge.schemas.jobs import Link
from ckptforge.schemas.manifest import Manifest
from ckptforge.storage import locations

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
) -> None:
    if not link_is_valid(service.settings, job_id, name, expires, signature):
        await authenticate(request, service, bearer)


@router.get(
    "/files/{name:path}",
    dependencies=[Depends(_key_or_link)],
    response_class=Response,
    responses={200: _BYTES, 206: _BYTES, 307: {"description": "To a presigned URL."}, 400: {}, 416: {}},
)
def download_file(job_id: str, name: str, service: TheService) -> Response:
    """A file that the manifest names, or the manifest. Range is honoured; a bucket's file is a redirect."""
    uri = _locate(service, job_id, name)
    if link := service.settings.storage().writable_store(uri).link(uri, service.settings.s3_public_url, _LINK_SECONDS):
        return RedirectResponse(link)
    return FileResponse(uri, media_type="application/octet-stream", filename=locations.name(uri))


@router.get("/links/{name:path}", dependencies=[Depends(authenticate)])
def link_to_file(job_id: str, name: str, service: TheService) -> Link:
    """A short-lived link to a file, for a browser, which cannot send an API key with a download."""
    _locate(service, job_id, name)
    expires = int(time.time()) + _LINK_SECONDS
    query = f"expires={expires}&signature={link_signature(service.settings, job_id, name, expires)}"
    return Link(url=f"/v1/jobs/{job_id}/files/{quote(name)}?{query}", expires_at=datetime.fromtimestamp(expires, UTC))


def _locate(service: Service, job_id: str, name: str) -> str:
    job = service.ledger.requests.get(job_id)
    if not job.finished:
        raise ConversionError("not_finished", f"{job_id} has not ended, so it has no files yet.")
    target = Target(job.recipe["output"]["uri"], service.settings.storage())
    sizes = {file.name: file.size for file in job.result.files} if isinstance(job.result, Manifest) else {}
    if name not in sizes and not (sizes and name == target.manifest_name):
        raise ConversionError("not_found", f"{job_id} wrote no file of that name. Its `result.files` lists them.")
    uri = target.locate(name)
    current, entry = None, target.store.stat(uri)
    with tolerating("corrupt_checkpoint", "unsupported_format", "limit_exceeded"):  # something else has its name now
        current = target.manifest()
    is_link = not target.store.remote and Path(uri).is_symlink()
    if not (current and current.job_id == job_id and entry and entry.size == sizes.get(name, entry.size)) or is_link:
        raise ConversionError("output_gone", f"{uri} has been replaced or removed since {job_id} wrote it.")
    return uri

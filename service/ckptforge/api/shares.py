"""One expiring link to a whole model, for someone with no key.

Its bytes pass through the API. A store's own signed URL would serve whatever later takes the file's name.
"""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool

from ckptforge.api.access import TheCaller, TheJob, authenticate
from ckptforge.api.bodies import fields_in, read_body, takes
from ckptforge.api.callers import Caller
from ckptforge.api.links import sign, signer_of
from ckptforge.api.problems import documented
from ckptforge.api.service import Service, TheService
from ckptforge.api.stored import StoredOutput
from ckptforge.api.streams import as_tar, download_of
from ckptforge.errors import ConversionError
from ckptforge.publication.deletion import in_order_of_removal
from ckptforge.schemas.jobs import Link
from ckptforge.schemas.outputs import SharedModel, ShareRequest
from ckptforge.storage import locations

router = APIRouter(prefix="/v1", tags=["outputs"], responses=documented(401, 403, 404, 410, 422, 503))

_TOKEN = re.compile(r"(?P<job>\w+)-(?P<expires>[0-9]{1,11})-(?P<signature>\w+)")
_CONTENT: dict[str, Any] = {"content": {"application/octet-stream": {}}}
_BYTES: dict[int | str, dict[str, Any]] = {200: _CONTENT, 206: _CONTENT, 416: {}}


@router.post(
    "/jobs/{job_id}/share", responses=documented(409, 413), openapi_extra=takes("ShareRequest", required=False)
)
async def share_output(job: TheJob, request: Request, service: TheService, caller: TheCaller) -> Link:
    """A link to the whole output. It ends when it expires, the output changes, or this key is revoked."""
    body = await read_body(request)

    def share() -> Link:
        expires = int(time.time()) + fields_in(body, ShareRequest).expires_in
        output, expires_at = StoredOutput(service, caller, job), datetime.fromtimestamp(expires, UTC)
        output.files()
        output.note("output_shared", f"Shared until {expires_at:%Y-%m-%d %H:%M} UTC")
        token = f"{job.id}-{expires}-{sign(service, caller, expires, 'share', job.id)}"
        return Link(url=f"/v1/shared/{token}", expires_at=expires_at)

    return await run_in_threadpool(share)


@dataclass(frozen=True)
class _Shared:
    output: StoredOutput
    expires: int

    @property
    def name(self) -> str:
        """Of the folder in the archive."""
        target = self.output.target
        name = target.single_file.rpartition(".")[0] if target.single_file else locations.name(target.uri)
        return re.sub(r"[^\w@+=.-]", "_", name).lstrip(".-") or self.output.job.id


async def _shared(token: str, request: Request, service: TheService) -> _Shared:
    parts = _TOKEN.fullmatch(token)
    if parts and int(parts["expires"]) <= time.time():
        raise ConversionError("link_expired", "This link has expired. Ask for a new one.")
    signer = parts and await _signer(request, service, parts["job"], int(parts["expires"]), parts["signature"])
    if not (parts and signer):
        message = "This link is not valid. Check that it was copied whole, or ask for a new one."
        raise ConversionError("invalid_link", message)
    job = await run_in_threadpool(service.job, signer, parts["job"])
    return _Shared(StoredOutput(service, signer, job), int(parts["expires"]))


async def _signer(request: Request, service: Service, job_id: str, expires: int, signature: str) -> Caller | None:
    if signer := signer_of(service, signature, expires, "share", job_id):
        return signer
    service.keyring.require_whole()
    with suppress(ConversionError):  # a service with no keys is open to its own machine, and so are its links
        local = await authenticate(request, service, None)
        return local if signature == sign(service, local, expires, "share", job_id) else None
    return None


TheShared = Annotated[_Shared, Depends(_shared)]


@router.get("/shared/{token}", response_class=Response, responses=_BYTES)
def download_shared_model(shared: TheShared, request: Request) -> Response:
    """The whole model as a tar archive of one folder. Range is honoured."""
    job, target, files = shared.output.job, shared.output.target, shared.output.files()
    # What a loader starts from comes after all that it needs, so that an archive which is cut short does not load.
    *stages, manifest = in_order_of_removal(target, files)
    members = {f"{shared.name}/{name}": files[name] for stage in [*reversed(stages), manifest] for name in stage}
    return download_of(request, as_tar(members, int(job.created_at.timestamp())), f"{shared.name}.tar", job.id)


@router.get("/shared/{token}/files")
def list_shared_files(shared: TheShared) -> SharedModel:
    """The model's manifest, which has each file's name, size and SHA-256."""
    output, expires_at = shared.output, datetime.fromtimestamp(shared.expires, UTC)
    output.files()
    return SharedModel(
        name=shared.name, single_file=output.target.single_file, expires_at=expires_at, manifest=output.manifest
    )


@router.get("/shared/{token}/files/{name:path}", response_class=Response, responses=_BYTES)
def download_shared_file(shared: TheShared, name: str, request: Request) -> Response:
    """One file, or the manifest. Range is honoured."""
    return download_of(request, [shared.output.files([name])[name]], locations.name(name), shared.output.job.id)

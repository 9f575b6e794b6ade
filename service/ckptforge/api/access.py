"""Who may call: holders of an API key, or, with no keys set, programs on this machine but not web pages."""

from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from ckptforge.api.callers import Caller
from ckptforge.api.service import TheService
from ckptforge.errors import ConversionError
from ckptforge.schemas.jobs import Job

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False, scheme_name="APIKey"))]


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


async def authenticate(request: Request, service: TheService, bearer: Bearer) -> Caller:
    if not service.keyring.is_needed:
        _require_local_caller(request)
        return Caller(b"")
    if caller := service.keyring.holder_of(bearer.credentials if bearer else ""):
        return caller
    wrong = "This API key is not valid." if bearer else "This service needs an API key."
    raise ConversionError("unauthorized", f"{wrong} Send one as `Authorization: Bearer KEY`.")


def _require_local_caller(request: Request) -> None:
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    try:
        # A page that points its own name at 127.0.0.1 still sends that name as the Host.
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local or origin not in (None, f"http://{host}", f"https://{host}"):
        message = "Without API keys, only localhost may be asked for, and not by another site's page."
        raise ConversionError("access_denied", message)


TheCaller = Annotated[Caller, Depends(authenticate)]


def _job_in_path(job_id: str, service: TheService, caller: TheCaller) -> Job:
    return service.job(caller, job_id)


def _id_in_path(job_id: str, service: TheService, caller: TheCaller) -> str:
    service.require_job(caller, job_id)
    return job_id


TheJob = Annotated[Job, Depends(_job_in_path)]
TheJobId = Annotated[str, Depends(_id_in_path)]  # for a route that does not need the job, whose result may be large

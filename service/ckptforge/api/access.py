"""Who may call: holders of an API key, or, with no keys set, programs on this machine but not web pages."""

import hashlib
import hmac
import time
from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from ckptforge.api.service import TheService
from ckptforge.errors import ConversionError
from ckptforge.settings import Settings

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False, scheme_name="APIKey"))]


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


async def authenticate(request: Request, service: TheService, bearer: Bearer) -> str:
    """A name for the caller that does not give its key away."""
    keys = service.settings.api_keys
    if not keys:
        _require_local_caller(request)
        return "local"
    given = _digest(bearer.credentials if bearer else "")
    if not sum(hmac.compare_digest(given, _digest(key.get_secret_value())) for key in keys):
        wrong = "This API key is not valid." if bearer else "This service needs an API key."
        raise ConversionError("unauthorized", f"{wrong} Send one as `Authorization: Bearer KEY`.")
    return given.hex()


def _require_local_caller(request: Request) -> None:
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    try:
        # A page that points its own name at 127.0.0.1 still sends that name as the Host.
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local or origin not in (None, f"http://{host}", f"https://{host}"):
        message = "Without CKPTFORGE_API_KEYS, only localhost may be asked for, and not by another site's page."
        raise ConversionError("access_denied", message)


Caller = Annotated[str, Depends(authenticate)]


def link_signature(settings: Settings, job_id: str, name: str, expires: int) -> str:
    """Made from the API keys, so that every copy of the API agrees, and revoking a key ends the links."""
    secret = _digest("\n".join(sorted(key.get_secret_value() for key in settings.api_keys)))
    return hmac.digest(secret, f"download\n{expires}\n{job_id}\n{name}".encode(errors="replace"), "sha256").hex()


def link_is_valid(settings: Settings, job_id: str, name: str, expires: int, signature: str) -> bool:
    expected = link_signature(settings, job_id, name, expires).encode()
    valid = hmac.compare_digest(expected, signature.encode(errors="replace")) and time.time() < expires
    return valid and bool(settings.api_keys)

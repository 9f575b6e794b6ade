"""Signed links. One stands for the key that made it, for one purpose, and ends when that key is revoked."""

import hmac
import json
import time

from ckptforge.api.callers import Caller
from ckptforge.api.service import Service


def sign(service: Service, caller: Caller, expires: int, *purpose: str) -> str:
    return hmac.digest(service.link_secret + caller.digest, json.dumps([expires, *purpose]).encode(), "sha256").hex()


def signer_of(service: Service, signature: str, expires: int, *purpose: str) -> Caller | None:
    """None unless the link is good. It opens no more than its signer may see, so fetch the job as that caller."""
    given = signature.encode(errors="replace")
    for caller in service.keyring.callers() if time.time() < expires else ():
        if hmac.compare_digest(given, sign(service, caller, expires, *purpose).encode()):
            return caller
    return None

"""Signing a webhook, and checking one."""

import base64
import binascii
import hmac
import time
from collections.abc import Mapping

from ckptforge.errors import ConversionError

_TOLERANCE_SECONDS = 300


def signing_key(secret: str) -> bytes:
    try:
        key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
    except (binascii.Error, ValueError):
        key = b""
    if not 24 <= len(key) <= 64:
        raise ValueError("a secret is whsec_ and then 24 to 64 bytes in base64, as from `openssl rand -base64 32`")
    return key


def _signature(secret: str, message_id: str, timestamp: str, body: bytes) -> str:
    signed = f"{message_id}.{timestamp}.".encode(errors="replace") + body
    return "v1," + base64.b64encode(hmac.digest(signing_key(secret), signed, "sha256")).decode()


def signed_headers(secret: str, message_id: str, body: bytes) -> dict[str, str]:
    timestamp = str(int(time.time()))
    signature = _signature(secret, message_id, timestamp, body)
    return {"webhook-id": message_id, "webhook-timestamp": timestamp, "webhook-signature": signature}


def require_signed(secret: str, headers: Mapping[str, str], body: bytes) -> None:
    given = {name.lower(): value for name, value in headers.items()}
    message_id, timestamp, signatures = (given.get(f"webhook-{part}", "") for part in ("id", "timestamp", "signature"))
    expected = _signature(secret, message_id, timestamp, body).encode()
    if not any(hmac.compare_digest(expected, signature.encode(errors="replace")) for signature in signatures.split()):
        raise ConversionError(
            "access_denied", "The webhook's signature is wrong. Check the raw body, not a parsed one."
        )
    if not timestamp.isdecimal() or abs(time.time() - int(timestamp)) > _TOLERANCE_SECONDS:
        raise ConversionError("access_denied", "The webhook's timestamp is more than five minutes off.")

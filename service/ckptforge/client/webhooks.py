"""The receiving end of a webhook."""

import os
from collections.abc import Mapping

from pydantic import ValidationError

from ckptforge.errors import ConversionError
from ckptforge.schemas.jobs import Webhook
from ckptforge.schemas.signatures import require_signed, signing_key


def verify_webhook(body: bytes | str, headers: Mapping[str, str], secret: str | None = None) -> Webhook:
    """The message in a raw request body. Raises `access_denied` unless the service signed it just now.

    `secret` defaults to CKPTFORGE_WEBHOOK_SECRET.
    """
    secret = secret or os.environ.get("CKPTFORGE_WEBHOOK_SECRET", "")
    try:
        signing_key(secret)
    except ValueError as error:
        raise ConversionError("invalid_setting", f"Give the service's CKPTFORGE_WEBHOOK_SECRET: {error}.") from None
    require_signed(secret, headers, body.encode(errors="replace") if isinstance(body, str) else body)
    try:
        return Webhook.model_validate_json(body)
    except ValidationError:
        raise ConversionError("unexpected_reply", "The webhook is signed, but holds no job that is known.") from None

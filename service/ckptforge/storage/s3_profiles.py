"""Which boto3 profile each bucket is reached through. Like the profiles, this belongs to the process, not to a job."""

import os
import re
from collections.abc import Mapping

from ckptforge.errors import ConversionError

SETTING = "CKPTFORGE_S3_PROFILES"
_PAIR = re.compile(r"(?:s3://)?([A-Za-z0-9._-]{1,255})/?\s*=\s*([^=]+)")


def profiles_by_bucket(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """A mistake is refused, since its bucket would be looked for in another store, with that one's keys."""
    profiles: dict[str, str] = {}
    for item in filter(None, map(str.strip, environment.get(SETTING, "").split(","))):
        pair = _PAIR.fullmatch(item)
        if not pair:
            message = f"{SETTING}: write whole buckets and their profiles, as in runs=aws,models=r2."
            raise ConversionError("invalid_setting", message)
        if profiles.setdefault(pair[1], pair[2]) != pair[2]:
            raise ConversionError("invalid_setting", f"{SETTING} gives the bucket {pair[1]} two profiles.")
    return profiles


def profile_of(uri: str) -> str | None:
    return profiles_by_bucket().get(uri.removeprefix("s3://").partition("/")[0])

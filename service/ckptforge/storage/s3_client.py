"""The boto3 client as S3 servers really need it, and its errors as coded ones."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

import boto3
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
)
from botocore.loaders import Loader, create_loader
from botocore.session import get_session

from ckptforge.errors import ConversionError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

CONNECTIONS = 64


@cache
def service_definitions() -> Loader:
    """botocore's parsed JSON, which is most of what making a client costs. It holds no credentials."""
    loader = create_loader()
    for kind in ("service-2", "endpoint-rule-set-1", "paginators-1"):
        loader.load_service_model("s3", kind)
    loader.load_data_with_path("endpoints")
    return loader


def make_client(endpoint: str | None = None) -> "S3Client":
    """Credentials, region and the default endpoint come from boto3's own `AWS_*` settings."""
    session = get_session()
    session.register_component("data_loader", service_definitions())
    config = Config(
        signature_version="s3v4",
        # Parts carry Content-MD5, the one check that every server enforces. A second checksum only costs time.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
        retries={"mode": "standard", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", 8))},
        max_pool_connections=CONNECTIONS,
        connect_timeout=10,
        read_timeout=60,
    )
    return boto3.Session(botocore_session=session).client("s3", endpoint_url=endpoint, config=config)


def split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def status(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def error_name(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code") or str(status(error))


@contextmanager
def coded(action: str, uri: str) -> Iterator[None]:
    """Servers' messages can quote keys and signed URLs, so only the error's name is passed on."""
    failed = f"Could not {action} {uri}"
    try:
        yield
    except ClientError as error:
        name = error_name(error)
        if status(error) in (401, 403) or name in ("ExpiredToken", "InvalidToken"):
            message = f"{failed}: {name}. Check the AWS credentials and the bucket's policy."
            raise ConversionError("access_denied", message) from error
        if name == "NoSuchBucket":
            raise ConversionError("storage_error", f"{failed}: no such bucket. Create it first.", False) from error
        transient = status(error) not in (400, 405, 411, 413, 501) or name in ("RequestTimeout", "BadDigest")
        raise ConversionError("storage_error", f"{failed}: the store answered {name}.", transient) from error
    except (NoCredentialsError, PartialCredentialsError, ProfileNotFound) as error:
        message = f"{failed}: no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile."
        raise ConversionError("access_denied", message) from error
    except ParamValidationError as error:
        raise ConversionError("invalid_recipe", f"{failed}: not a valid bucket and key.") from error
    except (BotoCoreError, OSError, ValueError) as error:
        message = f"{failed}: {type(error).__name__}. Check AWS_ENDPOINT_URL and that the store is up."
        raise ConversionError("storage_error", message) from error


@cache
def _signer(endpoint: str | None) -> "S3Client":
    return make_client(endpoint)


def presigned_url(uri: str, public_endpoint: str | None, seconds: int) -> str:
    """A signature covers the host, so a store that users reach under another name is signed for under that one."""
    bucket, key = split(uri)
    parameters = {"Bucket": bucket, "Key": key, "ResponseContentDisposition": "attachment"}
    with coded("make a link to", uri):
        signer = _signer(public_endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"))
        return signer.generate_presigned_url("get_object", parameters, seconds)

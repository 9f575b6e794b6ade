"""The boto3 client as S3 servers really need it, and links that it signs."""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config
from botocore.loaders import Loader, create_loader
from botocore.session import get_session

from ckptforge.storage.patience import Patience
from ckptforge.storage.s3_faults import ask, tolerating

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


def make_client(endpoint: str | None = None, region: str | None = None) -> "S3Client":
    """Credentials and the default region and endpoint come from boto3's own `AWS_*` settings."""
    session = get_session()
    session.register_component("data_loader", service_definitions())
    config = Config(
        signature_version="s3v4",
        # Each body carries the one checksum that its bucket enforces. A second only costs time.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
        # botocore's retries draw on one small quota, which a second of faults on many threads empties.
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=CONNECTIONS,
        connect_timeout=60,  # also for each block of a body that is being sent
        read_timeout=120,  # on a slow uplink, most of a part is still in the network's buffers when this starts
    )
    return boto3.Session(botocore_session=session).client("s3", region, endpoint_url=endpoint, config=config)


def split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def presigned_url(uri: str, public_endpoint: str | None, seconds: int) -> str:
    """A signature covers the host and the region, and nobody corrects it for a browser as botocore does for us."""
    bucket, key = split(uri)
    parameters = {"Bucket": bucket, "Key": key, "ResponseContentDisposition": "attachment"}

    def sign() -> str:
        # A new client each time: one that is kept goes on signing with credentials that have been rotated away.
        signer = make_client(public_endpoint, _region_of(bucket))
        return signer.generate_presigned_url("get_object", parameters, seconds)

    return ask(Patience(short=True), "make a link to", uri, sign)


def _region_of(bucket: str) -> str:
    """The one that botocore ends up signing for. A reply's own header may name a place that no signature takes."""
    client = make_client()
    regions = [client.meta.region_name]

    def note_region(request: Any, **_: object) -> None:
        regions.extend(re.findall(r"/\d{8}/([\w-]+)/s3", str(request.headers.get("Authorization"))))

    client.meta.events.register("before-send.s3", note_region)
    with tolerating(*range(500)):  # a refusal comes after the redirection, so it serves as well
        client.head_bucket(Bucket=bucket)
    return regions[-1]

"""The boto3 client as S3 servers really need it, and links that it signs."""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config
from botocore.exceptions import InvalidConfigError
from botocore.loaders import Loader, create_loader
from botocore.session import Session

from ckptforge.storage.patience import Patience
from ckptforge.storage.s3_faults import ask, tolerating
from ckptforge.storage.s3_profiles import profile_of

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

CONNECTIONS = 64
_PUBLIC_URL = "ckptforge_public_url"  # in a profile


@cache
def service_definitions() -> Loader:
    """botocore's parsed JSON, which is most of what making a client costs. It holds no credentials."""
    loader = create_loader()
    for kind in ("service-2", "endpoint-rule-set-1", "paginators-1"):
        loader.load_service_model("s3", kind)
    loader.load_data_with_path("endpoints")
    return loader


class _ProfileSession(Session):
    """boto3 takes a named profile's keys, but lets the environment override where they are sent."""

    def __init__(self, profile: str) -> None:
        super().__init__(profile=profile)
        self._own = self.get_scoped_config()
        self.set_config_variable("ignore_configured_endpoint_urls", True)
        self.set_config_variable("region", self._own.get("region") or "us-east-1")
        if "ca_bundle" in self._own:
            self.set_config_variable("ca_bundle", self._own["ca_bundle"])

    def create_client(self, service_name: str, *arguments: Any, **options: Any) -> Any:
        """Also called for the client that assumes the profile's role."""
        services = self.full_config["services"].get(self._own["services"]) if "services" in self._own else {}
        if services is None:
            raise InvalidConfigError(error_msg="its services section is missing")
        endpoint = services.get(service_name, {}).get("endpoint_url") or self._own.get("endpoint_url")
        options["endpoint_url"] = options.get("endpoint_url") or endpoint
        return super().create_client(service_name, *arguments, **options)


def make_client(profile: str | None = None, endpoint: str | None = None, region: str | None = None) -> "S3Client":
    """Without a profile, credentials and the default region and endpoint come from boto3's own `AWS_*` settings."""
    session = _ProfileSession(profile) if profile else Session()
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
    """A signature covers the host and the region, and nobody corrects it for a browser as botocore does for us.

    `public_endpoint` is the default store's. A profile names its own.
    """
    profile = profile_of(uri)
    bucket, key = split(uri)
    parameters = {"Bucket": bucket, "Key": key, "ResponseContentDisposition": "attachment"}

    def sign() -> str:
        # A new client each time: one that is kept goes on signing with credentials that have been rotated away.
        endpoint = _ProfileSession(profile).get_scoped_config().get(_PUBLIC_URL) if profile else public_endpoint
        signer = make_client(profile, endpoint, _region_of(bucket, profile))
        return signer.generate_presigned_url("get_object", parameters, seconds)

    return ask(Patience(short=True), "make a link to", uri, sign)


def _region_of(bucket: str, profile: str | None) -> str:
    """The one that botocore ends up signing for. A reply's own header may name a place that no signature takes."""
    client = make_client(profile)
    regions = [client.meta.region_name]

    def note_region(request: Any, **_: object) -> None:
        regions.extend(re.findall(r"/\d{8}/([\w-]+)/s3", str(request.headers.get("Authorization"))))

    client.meta.events.register("before-send.s3", note_region)
    with tolerating(*range(500)):  # a refusal comes after the redirection, so it serves as well
        client.head_bucket(Bucket=bucket)
    return regions[-1]

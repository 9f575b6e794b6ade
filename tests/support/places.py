from functools import cache

import pytest

from tests.support.checks import contents
from tests.support.direct_s3 import DirectClient
from tests.support.hub import Hub
from tests.support.strict_s3 import StrictS3


class OnDisk:
    def __init__(self, folder):
        self.folder, self.uri = folder, str(folder)

    def put(self, name, data):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)

    def get(self, name):
        return (self.folder / name).read_bytes()

    def contents(self):
        return contents(self.folder)

    def open_uploads(self):
        return list(self.folder.rglob(".ckptforge*"))


class InBucket:
    def __init__(self, bucket):
        self.bucket, self.uri, self.open_uploads = bucket, f"{bucket.uri}/out", bucket.open_uploads
        self._fetch = cache(lambda name, version: bucket.get(f"out/{name}"))

    def put(self, name, data):
        self.bucket.put(f"out/{name}", data)

    def get(self, name):
        return self.bucket.get(f"out/{name}")

    def contents(self):
        return {name: self._fetch(name, version) for name, version in self.bucket.versions("out").items()}


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path):
    """Somewhere to write an output."""
    return OnDisk(tmp_path / "new/out") if request.param == "disk" else InBucket(request.getfixturevalue("bucket"))


@pytest.fixture
def strict(monkeypatch):
    """The store that every s3:// location leads to."""
    with StrictS3() as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.url)
        yield store


@pytest.fixture
def direct(strict, monkeypatch):
    """The same without HTTP."""
    monkeypatch.setattr("ckptforge.storage.s3.make_client", lambda profile: DirectClient(strict))
    return strict


@pytest.fixture
def hub(monkeypatch):
    """The Hub that every hf:// location leads to. It takes files by LFS, unless a test turns Xet on."""
    from huggingface_hub import constants

    with Hub() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield server

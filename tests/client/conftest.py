import pytest

from ckptforge import Client
from tests.client.kit import KEY
from tests.support.checks import EXAMPLE
from tests.support.service import Service


@pytest.fixture(scope="session")
def service(tmp_path_factory, seaweedfs):
    with Service(tmp_path_factory.mktemp("service"), {"AWS_ENDPOINT_URL": seaweedfs.url}, api_keys=KEY) as running:
        running.start_api(workers=1)
        yield running


@pytest.fixture(scope="session")
def client(service):
    with Client(service.url, KEY) as connected:
        yield connected


@pytest.fixture(scope="session")
def sharded(client):
    """A job that has succeeded, with several files."""
    return client.submit({"source": EXAMPLE, "output": {"max_shard_size": "15kB"}}).wait(120)

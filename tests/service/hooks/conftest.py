import pytest

from tests.support.service import Service


@pytest.fixture(scope="package")
def service(tmp_path_factory, seaweedfs):
    with Service(tmp_path_factory.mktemp("service"), {"AWS_ENDPOINT_URL": seaweedfs.url}) as running:
        running.start_api()
        running.start_worker()
        yield running


@pytest.fixture
def folder(service, tmp_path):
    """One that the service may read and write."""
    made = service.folder / tmp_path.name
    made.mkdir()
    return made

import pytest
from fastapi.testclient import TestClient

from ckptforge import Client
from ckptforge.api.app import create_app
from ckptforge.ledger import Ledger
from ckptforge.settings import Settings
from tests.service.client.kit import KEY
from tests.support.checks import EXAMPLE
from tests.support.service import Service


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/ledger.db"
    return request.getfixturevalue("postgresql").new_database()


@pytest.fixture
def open_ledger(database_url):
    opened = []

    def make(**settings):
        opened.append(Ledger(Settings.checked({"database_url": database_url, "retry_seconds": 0, **settings})))
        opened[-1].database.migrate()
        return opened[-1]

    yield make
    for ledger in opened:
        ledger.database.engine.dispose()


@pytest.fixture
def open_api(tmp_path):
    """The API in this process, with no worker and no background chores."""

    def make(**settings):
        roots = f"{tmp_path},{EXAMPLE},s3://"
        app = create_app(Settings.checked({"home": tmp_path, "read_roots": roots, "write_roots": roots, **settings}))
        return TestClient(app, base_url="http://127.0.0.1:8000", follow_redirects=False)

    return make


@pytest.fixture
def api(open_api):
    return open_api()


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

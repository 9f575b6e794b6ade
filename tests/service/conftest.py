import pytest
from fastapi.testclient import TestClient
from sqlalchemy import create_engine

from ckptforge import Client
from ckptforge.api.app import create_app
from ckptforge.ledger import Ledger
from ckptforge.settings import Settings
from tests.service.client.kit import KEY
from tests.support.checks import EXAMPLE
from tests.support.servers import PATIENCE_SECONDS
from tests.support.service import Service


@pytest.fixture(autouse=True)
def _close_databases(monkeypatch):
    """An app outlives its test, and a process that got many such tests would run out of files or connections."""
    engines = []

    def noted(*arguments, **options):
        engines.append(create_engine(*arguments, **options))
        return engines[-1]

    for module in ("ckptforge.ledger.database", "kombu.transport.sqlalchemy"):
        monkeypatch.setattr(f"{module}.create_engine", noted)
    yield
    for engine in engines:
        engine.dispose()


@pytest.fixture
def slow_replies_count(monkeypatch):
    """A wait that runs out gives its last request one second, and then calls the service unavailable."""
    monkeypatch.setattr("ckptforge.client.waiting._LATE_REPLY_SECONDS", PATIENCE_SECONDS)


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/ledger.db"
    return request.getfixturevalue("postgresql").new_database()


@pytest.fixture
def open_ledger(database_url):
    def make(**settings):
        ledger = Ledger(Settings.checked({"database_url": database_url, "retry_seconds": 0, **settings}))
        ledger.database.migrate()
        return ledger

    return make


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


@pytest.fixture(scope="module")
def service(tmp_path_factory, seaweedfs):
    with Service(tmp_path_factory.mktemp("service"), {"AWS_ENDPOINT_URL": seaweedfs.url}, api_keys=KEY) as running:
        running.start_api()
        running.start_worker()
        yield running


@pytest.fixture(scope="module")
def client(service):
    with Client(service.url, KEY) as connected:
        yield connected


@pytest.fixture(scope="module")
def sharded(client):
    """A job that has succeeded, with several files."""
    return client.submit({"source": EXAMPLE, "output": {"max_shard_size": "15kB"}}).wait(120)

import pytest
from fastapi.testclient import TestClient

from ckptforge.api import create_app
from ckptforge.ledger import Ledger
from ckptforge.settings import Settings
from tests.support.checks import EXAMPLE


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

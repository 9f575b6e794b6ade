"""What a service does when nothing is set, and what its probe says."""

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import event

from ckptforge import ConversionError
from ckptforge.api.app import create_app
from ckptforge.ledger import Ledger
from ckptforge.settings import Settings
from tests.support.checks import refused


def open_api(tmp_path, **settings):
    app = create_app(Settings.checked({"home": tmp_path, "working_directory": tmp_path, **settings}))
    return TestClient(app, base_url="http://127.0.0.1:8000")


@pytest.mark.parametrize(
    ("recipe", "setting"),
    [({"source": "s3://runs/a"}, "READ_ROOTS"), ({"source": "hf://org/a", "output": "s3://runs/b"}, "WRITE_ROOTS")],
)
def test_a_bucket_is_out_of_reach_until_it_is_named(tmp_path, recipe, setting):
    reply = open_api(tmp_path).post("/v1/jobs", json={"recipe": recipe})
    assert (reply.status_code, reply.json()["code"]) == (403, "access_denied")
    assert f"outside CKPTFORGE_{setting}. Add s3://runs there" in reply.json()["detail"]
    named = open_api(tmp_path, **{setting.lower(): f"{tmp_path},s3://runs"})
    assert named.post("/v1/jobs", json={"recipe": recipe}).status_code == 202


def test_an_output_root_in_a_bucket_opens_only_itself(tmp_path):
    api = open_api(tmp_path, output_root="s3://models/outputs")
    assert api.post("/v1/jobs", json={"recipe": {"source": "s3://models/outputs/a"}}).status_code == 202
    assert api.post("/v1/jobs", json={"recipe": {"source": "s3://models/a"}}).status_code == 403


@pytest.mark.parametrize("root", ["hf://models/org", "hf://org", "hf://models/"])
def test_a_hub_root_may_be_spelled_either_way(root):
    roots = Settings.checked({"read_roots": root}).readable()
    roots.require("hf://org/toy@main/a")
    with pytest.raises(ConversionError, match="outside"):
        roots.require("s3://org/toy")


def test_readyz_fails_when_the_ledger_can_only_be_read(postgresql, tmp_path):
    url = postgresql.new_database()
    api = open_api(tmp_path, database_url=url)
    assert api.get("/readyz").status_code == 200
    name = url.rpartition("/")[2]
    postgresql.run(f"ALTER DATABASE {name} SET default_transaction_read_only = on")  # as on a replica
    postgresql.run(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'")
    assert api.get("/v1/jobs").status_code == 200
    assert api.get("/readyz").status_code == 503


def test_a_ledger_that_cannot_be_written_is_told_from_one_that_can(tmp_path):
    ledger = Ledger(Settings.checked({"home": tmp_path}))
    ledger.database.migrate()
    before = ledger.totals()
    ledger.require_writable()
    event.listen(ledger.database.engine, "checkout", lambda connection, *_: connection.execute("PRAGMA query_only = 1"))
    assert ledger.totals() == before
    with refused("unavailable"):
        ledger.require_writable()

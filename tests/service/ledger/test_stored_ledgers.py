"""A ledger with named keys, a batch and a filled index opens whole, on both databases."""

import json

from ckptforge.storage.roots import NamedKey
from tests.service.ledger.kit import as_far_as, assert_found_by_what_it_shows, restore
from tests.support.ledgers import CPU_WORKER
from tests.support.servers import ROOT

STORED = ROOT / "tests/fixtures/ledgers/v3_keys_and_search"


def test_its_jobs_keep_their_owners_roots_links_and_terms(open_api, database_url):
    restore(STORED / "ledger.db", database_url)
    then = json.loads((STORED / "shown.json").read_text())
    api = open_api(database_url=database_url, keys_file=STORED / "keys.yaml", read_roots="/", write_roots="/")
    api.headers["Authorization"] = "Bearer ops"
    jobs, batch = api.get("/v1/jobs").json()["data"], api.get(f"/v1/batches/{then['batch']['id']}").json()
    assert as_far_as({"jobs": jobs, "batch": batch}, then) == {"jobs": then["jobs"], "batch": then["batch"]}
    assert_found_by_what_it_shows(api, jobs)

    api.headers["Authorization"] = "Bearer alice"
    assert [job["step"] for job in api.get("/v1/jobs?run=exp7&order=step").json()["data"]] == [5, 20, 100]
    assert api.get("/v1/jobs?owner=ops").json()["data"] == []
    again = api.post("/v1/batches", json=then["request"], headers={"Idempotency-Key": "exp7"})
    assert (again.status_code, again.json()["id"]) == (200, batch["id"])
    assert api.get(then["link"], headers={"Authorization": ""}).status_code == 410  # well signed, but the file is gone
    ledger = api.app.state.service.ledger
    keys = [lease.key for lease in iter(lambda: ledger.leases.claim(CPU_WORKER), None)]
    assert keys == [NamedKey("ops", admin=True), NamedKey("alice", ["/tmp/runs"], ["/tmp/models"])]

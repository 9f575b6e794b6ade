from datetime import timedelta

import pytest

from tests.support.checks import refused, save_model
from tests.support.teams import Team, weights_at


@pytest.fixture
def team(tmp_path):
    save_model(tmp_path / "alice/model", weights_at(1))
    return Team(tmp_path)


def test_a_job_is_found_by_what_the_api_shows_of_it(team):
    body = f"recipe: {{source: {team.folder}/alice/model}}\nmetadata: {{lr: 2e-5, epoch: 1.0, seed: {'9' * 20}}}"
    other, reply = team.submit("alice", team.folder / "shared/a").json(), team["alice"].post("/v1/jobs", content=body)
    shown = reply.json()
    assert shown["metadata"] == {"lr": 2e-5, "epoch": 1.0, "seed": 10**20 - 1}

    def ids(**query):
        return [job["id"] for job in team["ops"].get("/v1/jobs", params=query).raise_for_status().json()["data"]]

    for key, text in reply.json(parse_float=str, parse_int=str)["metadata"].items():
        assert ids(**{f"metadata.{key}": text}) == [shown["id"]]
    assert ids(created_after=shown["created_at"]) == ids(output=shown["recipe"]["output"]["uri"]) == [shown["id"]]
    assert ids(created_before=shown["created_at"], created_after=other["created_at"][:10]) == [other["id"]]
    assert ids(source=f"{team.folder}/shared/", owner="alice", q="") == [other["id"]]
    client = team.client("alice")
    tomorrow = client.job(shown["id"]).created_at.date() + timedelta(1)
    assert [job.id for job in client.jobs(metadata=shown["metadata"], created_before=tomorrow)] == [shown["id"]]
    assert list(client.jobs(created_after=tomorrow)) == []
    with refused("invalid_request", "created_after"):
        next(client.jobs(created_after="yesterday"))
    for query in ("order=step", "owner=a&owner=b", "metadata.a=1&metadata.a=2", "source=ftp://a", "ownr=a"):
        assert team["alice"].get(f"/v1/jobs?{query}").json()["code"] == "invalid_request", query


def test_a_page_leaves_out_most_sources_and_says_so(team, tmp_path, monkeypatch):
    release, ranks = team.ledger.leases.release, 640

    def with_many_sources(lease, ending):
        ending.result["sources"] *= 2 * ranks
        release(lease, ending)

    monkeypatch.setattr(team.ledger.leases, "release", with_many_sources)
    job_id = team.submit("alice", team.folder / "alice/model").json()["id"]
    team.run_next_job()
    whole = team["ops"].get(f"/v1/jobs/{job_id}").json()
    short = {**whole["result"], "sources": whole["result"]["sources"][:12], "sources_omitted": 2 * ranks - 12}
    for query in ("", "owner=alice", ""):  # before and after the index has stored it that way
        page = team["ops"].get(f"/v1/jobs?{query}")
        assert (page.json()["data"], len(page.content) < 6000) == ([{**whole, "result": short}], True)
    assert team["ops"].get("/v1/jobs?results=true").json()["data"] == [whole]
    client = team.client("alice")
    assert len(next(client.jobs()).result.sources) == 2 * ranks
    next(client.jobs(abridged=True)).download(tmp_path / "copy")
    assert (tmp_path / "copy/ckptforge.json").read_text().count('"version": "') == 2 * ranks

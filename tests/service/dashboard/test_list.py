"""The list of jobs: finding one, reading its row, and what the page asks of the service."""

import re
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.visitor import EXAMPLE, KEY, on_both_screens


def queue(service, count, **metadata):
    """No worker here has a GPU, so these wait."""
    return [service.submit({"source": EXAMPLE}, device="cuda", metadata=metadata) for _ in range(count)]


def test_filters_and_pages(service, user):
    ids = queue(service, 23, test="paging")
    service.http.post(f"/v1/jobs/{ids[-1]}/cancel")
    user.go("?metadata.test=paging")
    rows = user.page.locator("tbody tr")
    user.sees("No live worker takes cuda jobs")
    expect(user.card("Queue")).to_contain_text(f"GPU{service.get('/v1/workers')['queued']['cuda']}")
    for name, count in [("Older", 3), ("Newer", 20), ("Canceled", 1), ("Queued", 20), ("Older", 2), ("Failed", 0)]:
        user.press(name)
        expect(rows).to_have_count(count)
    user.sees("No jobs match")
    with user.noting_calls() as calls:
        user.page.go_back()
        expect(rows.last).to_have_attribute("data-key", ids[0])
    assert {call.replace(" after", "") for call in calls} == {"/v1/jobs metadata.test results status", "/v1/workers"}


def test_the_pager_of_an_earlier_list_does_not_undo_a_search(service, user):
    ids = queue(service, 21, test="overtaken")
    user.go("?metadata.test=overtaken")
    rows, search = user.page.locator("tbody tr"), user.page.get_by_role("searchbox")
    expect(rows).to_have_count(20)
    with user.slow_service("**/v1/jobs?*q=*"):
        search.fill(ids[5])
        expect(user.page).to_have_url(re.compile(f"q={ids[5]}"))
        user.press("Older")
    expect(rows).to_have_count(1)
    expect(rows).to_have_attribute("data-key", ids[5])
    expect(search).to_have_value(ids[5])


def test_polls_use_etags_and_keep_scroll_and_focus(service, user):
    ids = queue(service, 18, test="focus")
    user.go("?metadata.test=focus")
    link = user.page.locator(f"tr[data-key={ids[2]}] a").first
    link.focus()
    top = link.bounding_box()["y"]
    assert user.page.evaluate("scrollY") > 0
    with user.page.expect_response(lambda reply: "/v1/jobs?" in reply.url and reply.status == 304):
        user.catch_up()
    queue(service, 1, test="focus")
    user.catch_up()
    expect(user.page.locator("tbody tr")).to_have_count(19)
    expect(link).to_be_focused()
    assert link.bounding_box()["y"] == pytest.approx(top, abs=1)


def test_a_hidden_tab_rests(service, visit):
    user = visit(service, "new")
    user.page.clock.install()
    # Headless Chromium calls every tab visible.
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    user.page.evaluate(set_hidden, True)
    user.go("?metadata.test=hidden").sees("No jobs match")
    requests = []
    user.page.on("request", lambda request: requests.append(request.url))
    user.page.clock.run_for(60_000)
    queue(service, 1, test="hidden")
    user.sees("No jobs match")
    assert requests == []
    user.page.evaluate(set_hidden, False)
    expect(user.page.locator("tbody tr")).to_have_count(1)


@pytest.fixture(scope="module")
def team_jobs(locked):
    """Their ids by owner and name."""
    ids = {}
    for owner, names in {"ann": {"llama": 1, "mistral": 1, "llama-long": 2}, "ben": {"llama": 1}}.items():
        headers = {"Authorization": f"Bearer {locked.keys[owner]}"}
        for name, seed in names.items():
            request = {"recipe": {"source": f"s3://runs/{name}"}, "device": "cuda", "metadata": {"seed": seed}}
            ids[f"{owner} {name}"] = locked.http.post("/v1/jobs", json=request, headers=headers).json()["id"]
    return ids


@on_both_screens
def test_text_label_owner_and_dates_combine_and_live_in_the_address(locked, team_jobs, visit):
    user = visit(locked, "?status=queued", refusals=[401])
    user.enter_key(KEY)
    names = user.page.locator("tbody .whole-row")
    day = datetime.fromisoformat(locked.job(team_jobs["ann llama"])["created_at"]).astimezone().date()
    user.field("Search").press_sequentially("llam")
    expect(names).to_have_text(["runs/llama", "runs/llama-long", "runs/llama"])
    expect(user.field("Search")).to_be_focused()
    user.field("Owner").fill("ann")
    expect(names).to_have_text(["runs/llama-long", "runs/llama"])
    user.field("Label").fill("seed = 1")
    user.page.keyboard.press("Enter")
    expect(names).to_have_text(["runs/llama"])
    user.field("From").fill(str(day + timedelta(2)))
    user.sees("No jobs match")
    user.field("From").fill(str(day - timedelta(1)))
    user.field("To").fill(str(day))
    expect(user.page).to_have_url(re.compile(f"to={day}"))
    expect(user.page.locator("tbody tr")).to_have_attribute("data-key", team_jobs["ann llama"])

    user.page.reload()
    expect(user.field("Owner")).to_have_value("ann")
    user.press("seed=1 \N{MULTIPLICATION SIGN}")
    expect(names).to_have_count(2)
    user.field("To").fill(str(day - timedelta(1)))
    user.press("Show all jobs")
    expect(user.field("Search")).to_be_empty()


@on_both_screens
def test_a_status_that_is_chosen_before_the_answer_keeps_the_other_filters(user):
    user.go("").sees("Queue")
    with user.slow_service("**/v1/jobs?*"):
        user.field("Search").fill("llama")
        expect(user.page).to_have_url(re.compile("q=llama"))
        user.field("Label").fill("seed=1")
        user.press("Failed")
    expect(user.page).to_have_url(re.compile(r"#/\?q=llama&metadata.seed=1&status=failed$"))


@on_both_screens
def test_a_label_that_is_a_number_finds_its_jobs(service, user):
    job_id = service.submit({"source": EXAMPLE}, metadata={"lr": 2e-5, "epoch": 1.0, "seed": 12345678901234567891})
    service.submit({"source": EXAMPLE}, metadata={"lr": 2e-4, "epoch": 1.5, "seed": 12345678901234567890})
    for label in ("lr=", "epoch=1.0", "seed=12345678901234567891"):
        user.go(f"jobs/{job_id}").page.locator(".heading").get_by_role("link", name=label).click()
        user.press("Queued")
        expect(user.page.locator("tbody .status")).to_have_text(["Queued"])
        expect(user.page.locator("tbody tr")).to_have_attribute("data-key", job_id)


@on_both_screens
def test_long_names_can_be_read_whole(service, user):
    run = "llama-3.1-70b-instruct-support-chat-sft-lr2e-5-warmup-200-seed-17"
    labels = {"run": run, "step": 128_000, "dataset": "conversations-" * 5}
    merge = {"op": "merge_lora", "adapter": f"s3://runs/{run}/checkpoint-128000"}
    job_id = service.submit({"source": EXAMPLE, "steps": [merge], "output": "s3://models/chat"}, metadata=labels)
    row = user.go("").page.locator(f"tr[data-key={job_id}]")
    expect(row).to_contain_text("merge_lora → safetensors → s3://models/chat")
    is_whole = "link => [link, link.closest('td')].every(box => box.scrollWidth <= box.clientWidth)"
    for name in (f"{run}/checkpoint-128000", f"{run} · step 128000"):
        link = row.get_by_role("link", name=name, exact=True)
        expect(link).to_be_visible()
        assert link.evaluate(is_whole)

"""Keys, outages, a proxy and themes, and how the files are served."""

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.stage import behind_prefix
from tests.service.dashboard.visitor import EXAMPLE, KEY, on_both_screens
from tests.support.service import fetch


def test_a_new_user_enters_a_key_and_downloads_from_disk_and_bucket(locked, bucket, visit):
    user = visit(locked, refusals=[401])
    user.enter_key("wrong")
    user.sees("did not accept that key")
    user.enter_key(key := locked.keys["newcomer"])
    user.sees("No jobs yet")
    user.sees("None is running, so jobs wait")
    user.page.get_by_role("link", name="Consolidate ZeRO").click()
    user.field("source").fill(EXAMPLE)
    command = user.copy("the curl command")
    assert "Bearer $CKPTFORGE_API_KEY" in command
    assert key not in command
    user.press("Run job")
    user.sees("No worker is running")

    locked.work()
    on_disk = user.download("model.safetensors")
    user.press("Edit and run again")
    user.field("uri").fill(f"{bucket.uri}/out")
    user.have_run()
    assert user.download("model.safetensors") == bucket.get("out/model.safetensors") == on_disk

    user.page.reload()
    user.sees_status("Succeeded")
    user.press("Forget key")
    user.page.reload()
    user.sees("Enter an API key")
    expect(user.page.get_by_role("alert")).to_have_count(0)


@pytest.mark.parametrize("is_sent", [False, True])
def test_a_refusal_that_comes_late_spares_the_key_that_was_typed_since(locked, visit, is_sent):
    user, held = visit(locked, "new", refusals=[401]), []
    user.page.route("**/v1/workers", lambda route: held.append(route), times=1)
    user.go("").field("API key").fill(KEY)
    if is_sent:
        user.press("Continue")
    user.wait_until(lambda: held, "the request without a key")
    with user.page.expect_request_finished(lambda request: request == held[0].request):
        held[0].continue_()
    if not is_sent:
        expect(user.field("API key")).to_have_value(KEY)
        user.press("Continue")
    user.press("Workers")
    expect(user.card("Queue")).to_be_visible()
    expect(user.control("Forget key")).to_be_visible()


def test_a_form_that_loads_as_the_user_leaves_keeps_nobody(user):
    expect(user.field("source")).to_be_visible()
    user.page.evaluate("dispatchEvent(new Event('hashchange')); location.hash = '#/workers'")
    expect(user.card("Queue")).to_be_visible()


@on_both_screens
def test_a_key_outlives_its_tab_only_on_request_and_is_forgotten_in_every_tab(locked, visit):
    first = visit(locked, refusals=[401])
    first.enter_key(KEY)
    first.sees("Queue")
    first.go("new").field("source").fill("s3://runs/not-for-the-next-user")
    second = visit(locked, refusals=[401])
    second.field("Remember on this device").check()
    second.enter_key(KEY)
    third = visit(locked, refusals=[401])
    third.sees("Queue")

    third.press("Forget key")
    for user in (first, second, third):
        user.sees("Enter an API key")
        assert user.page.evaluate("sessionStorage.length + localStorage.length") == 0


@on_both_screens
def test_an_outage_is_announced_and_ends_by_itself(service, tiny, visit):
    watcher, author = (visit(service, route, refusals=["net::ERR_"]) for route in ("", "new"))
    watcher.sees("Queue")
    author.field("source").fill(tiny)
    service.stop_api()
    try:
        author.press("Run job")
        for user in (watcher, author):
            user.catch_up()
            expect(user.page.locator("#offline")).to_contain_text("The service is out of reach")
        expect(watcher.card("Queue")).to_be_visible()
    finally:
        service.start_api()
    for user in (watcher, author):
        expect(user.page.locator("body")).not_to_contain_text("out of reach")
    author.sees("The service is back")
    author.press("Run job")
    author.sees_status("Queued")


def test_an_outage_ends_although_its_notice_was_dismissed(tiny, user):
    user.refusals = ["net::ERR_"]
    banner = user.page.locator("#offline")
    user.field("source").fill(tiny)
    user.page.route("**/*", lambda route: route.abort())
    user.press("Run job")
    expect(banner).to_contain_text("out of reach")
    user.press("Dismiss")
    user.page.unroute_all(behavior="wait")
    user.catch_up()
    expect(banner).to_be_empty()


def test_all_works_under_a_proxys_prefix(service, tiny, folder, visit):
    with behind_prefix(service, "/tools/forge") as url:
        user = visit(service, "new", url=url)
        user.field("source").fill(tiny)
        user.field("uri").fill(str(folder / "out"))
        assert f"{url}/v1/jobs" in user.copy("the curl command")
        user.have_run()
        assert user.download("model.safetensors") == (folder / "out/model.safetensors").read_bytes()
        user.press("Share")
        user.press("Make a link")
        assert fetch(f"{user.copy('the link')}/files").json()["name"] == "out"
        user.press("Close")
        user.press("Jobs")
        user.sees("Queue")
        assert user.page.url == f"{url}/#/"
        user.page.goto("about:blank")


def test_the_theme_follows_the_system_until_one_is_chosen(service, visit):
    user = visit(service)
    page, light, dark = user.page.locator("html"), "rgb(246, 246, 244)", "rgb(18, 19, 21)"
    expect(page).to_have_css("background-color", light)
    user.page.emulate_media(color_scheme="dark")
    expect(page).to_have_css("background-color", dark)
    user.press("Light or dark")
    user.page.reload()
    expect(page).to_have_css("background-color", light)


@pytest.mark.parametrize(("path", "media_type"), [("/", "text/html"), ("/static/js/main.js", "text/javascript")])
def test_files_need_no_key_and_carry_the_policy(locked, path, media_type):
    reply = fetch(locked.url + path).raise_for_status()
    assert reply.headers["content-type"].startswith(media_type)
    assert reply.headers["x-content-type-options"] == "nosniff"
    policy = dict(rule.split(" ", 1) for rule in reply.headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy["script-src"] == policy["style-src"] == policy["connect-src"] == "'self'"
    assert fetch(locked.url + path, headers={"If-None-Match": reply.headers["etag"]}).status_code == 304


@pytest.mark.parametrize("name", ["missing.js", "js", "..%2F__init__.py"])
def test_nothing_else_is_served(locked, name):
    reply = fetch(f"{locked.url}/static/{name}")
    assert (reply.status_code, reply.json()["code"]) == (404, "not_found")

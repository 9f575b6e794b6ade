"""The list, polling, keys and themes, and how the files are served."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.service.dashboard.visitor import EXAMPLE
from tests.support.service import Service

KEY = "a-key-for-the-tests"


@pytest.fixture(scope="module")
def locked(tmp_path_factory, seaweedfs):
    """A service with a key and, at first, no worker."""
    with Service(tmp_path_factory.mktemp("locked"), seaweedfs.environment, api_keys=KEY) as service:
        service.start_api()
        yield service


def enter_key(user, key):
    user.field("API key").fill(key)
    user.page.keyboard.press("Enter")


def queue(service, count, **metadata):
    """No worker here has a GPU, so these wait."""
    return [service.submit({"source": EXAMPLE}, device="cuda", metadata=metadata) for _ in range(count)]


def test_a_new_user_enters_a_key_and_downloads_from_disk_and_bucket(locked, bucket, visit):
    user = visit(locked, refusals=[401])
    enter_key(user, "wrong")
    user.sees("did not accept that key")
    enter_key(user, KEY)
    user.sees("No jobs yet")
    user.sees("None is running, so jobs wait")
    user.page.get_by_role("link", name="Consolidate ZeRO").click()
    user.field("source").fill(EXAMPLE)
    command = user.copy("the curl command")
    assert "Bearer $CKPTFORGE_API_KEY" in command
    assert KEY not in command
    user.press("Run job")
    user.sees("No worker is running")

    locked.start_worker()
    on_disk = user.download("model.safetensors")
    user.press("Edit and run again")
    user.field("uri").fill(f"{bucket.uri}/out")
    user.press("Run job")
    assert user.download("model.safetensors") == bucket.get("out/model.safetensors") == on_disk

    user.page.reload()
    user.sees_status("Succeeded")
    user.press("Forget key")
    user.page.reload()
    user.sees("Enter an API key")
    expect(user.page.get_by_role("alert")).to_have_count(0)


def test_a_key_outlives_its_tab_only_on_request(locked, visit):
    first = visit(locked, refusals=[401])
    enter_key(first, KEY)
    first.sees("Workers")
    second = visit(locked, refusals=[401])
    second.field("Remember on this device").check()
    enter_key(second, KEY)
    visit(locked).sees("Workers")


def test_an_outage_is_announced_and_ends_by_itself(locked, visit):
    user = visit(locked, refusals=[401, "net::ERR_"])
    enter_key(user, KEY)
    user.sees("Workers")
    locked.api.kill()
    locked.api.wait()
    user.sees("The service is out of reach")
    expect(user.card("Workers")).to_be_visible()
    locked.start_api()
    expect(user.page.locator("#offline")).to_be_empty()


def test_filters_and_pages(service, visit):
    ids = queue(service, 23, test="paging")
    service.http.post(f"/v1/jobs/{ids[-1]}/cancel")
    user = visit(service, "?metadata.test=paging")
    rows = user.page.locator("tbody tr")
    user.sees("No live worker takes cuda jobs")
    expect(user.card("Queue")).to_contain_text(f"GPU{service.get('/v1/workers')['queued']['cuda']}")
    for name, count in [("Older", 3), ("Newer", 20), ("Canceled", 1), ("Queued", 20), ("Older", 2), ("Failed", 0)]:
        user.press(name)
        expect(rows).to_have_count(count)
    user.sees("No jobs match")
    user.page.go_back()
    expect(rows.last).to_have_attribute("data-key", ids[0])


def test_polls_use_etags_and_keep_scroll_and_focus(service, visit):
    ids = queue(service, 18, test="focus")
    user = visit(service, "?metadata.test=focus")
    link = user.page.locator(f"tr[data-key={ids[2]}] a").first
    link.focus()
    top = link.bounding_box()["y"]
    assert user.page.evaluate("scrollY") > 0
    with user.page.expect_response(lambda reply: "/v1/jobs?" in reply.url and reply.status == 304):
        pass
    queue(service, 1, test="focus")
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
    reply = httpx.get(locked.url + path).raise_for_status()
    assert reply.headers["content-type"].startswith(media_type)
    assert reply.headers["x-content-type-options"] == "nosniff"
    policy = dict(rule.split(" ", 1) for rule in reply.headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy["script-src"] == policy["style-src"] == policy["connect-src"] == "'self'"
    assert httpx.get(locked.url + path, headers={"If-None-Match": reply.headers["etag"]}).status_code == 304


@pytest.mark.parametrize("name", ["missing.js", "js", "..%2F__init__.py"])
def test_nothing_else_is_served(locked, name):
    reply = httpx.get(f"{locked.url}/static/{name}")
    assert (reply.status_code, reply.json()["code"]) == (404, "not_found")

"""A browser tab, driven by what a person sees in it."""

import json
import re
import shlex
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.servers import ROOT, wait_until

EXAMPLE = str(ROOT / "examples/zero3-llama")
KEY = "a-key-for-the-tests"
PATIENCE_MS = 60_000
SCREENS = {"desktop": {"width": 1280, "height": 720}, "phone": {"width": 340, "height": 700}}
on_both_screens = pytest.mark.parametrize("screen", SCREENS)
_START_OVER = """() => {
    sessionStorage.clear();
    history.replaceState(null, "", "#/new");
    dispatchEvent(new Event("hashchange"));
}"""
_WATCH_FOR_COPIED = """button => {
    button.saidCopied = false;
    const note = () => (button.saidCopied ||= button.textContent === "Copied");
    new MutationObserver(note).observe(button, { childList: true });
}"""


class Visitor:
    """Chromium itself logs each refused request; `refusals` names those that the test brings about."""

    def __init__(self, page, service, refusals=(), url=None):
        self.page, self.service, self.url, self.complaints = page, service, url or service.url, []
        self.refusals = refusals
        page.set_default_timeout(PATIENCE_MS)

        def note(message):
            is_refusal = message.text.startswith("Failed to load resource")
            if not (is_refusal and any(str(refusal) in message.text for refusal in self.refusals)):
                self.complaints.append(message.text)

        page.on("console", note)
        page.on("pageerror", lambda error: self.complaints.append(error.stack))

    def start_over(self):
        self.page.unroute_all()
        self.page.evaluate(_START_OVER)
        self.complaints, self.refusals = [], ()

    def faults(self):
        return self.complaints + [f"{pixels} px too wide" for pixels in [self.overflow()] if pixels]

    def go(self, route):
        self.page.goto(f"{self.url}/#/{route}")
        return self

    def control(self, name):
        controls = [self.page.get_by_role(role, name=name, exact=True) for role in ("button", "link")]
        return controls[0].or_(controls[1]).last

    def press(self, name):
        self.control(name).click()

    def enter_key(self, key):
        self.field("API key").fill(key)
        self.page.keyboard.press("Enter")

    def catch_up(self):
        """As on coming back to the tab, which spares the wait for the next poll."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def have_run(self, button="Run job"):
        """Presses a button that makes a job, and has the service run it."""
        with self.page.expect_response(lambda reply: reply.status == 202):
            self.press(button)
        self.service.work()
        self.catch_up()

    def wait_until(self, condition, what):
        """Playwright runs a test's handlers only during a call to it."""
        wait_until(lambda: self.page.wait_for_timeout(0) or condition(), what)

    @contextmanager
    def slow_service(self, pattern):
        """Such requests are answered only once the block is over."""
        held = []
        self.page.route(pattern, lambda route: held.append(route))
        yield held
        self.wait_until(lambda: held, f"a request for {pattern}")
        for route in held:
            route.continue_()
        self.page.unroute(pattern)

    @contextmanager
    def noting_calls(self):
        """Gives the set of the API's paths that the page asks for, each with the names of its parameters."""
        calls = set()

        def note(request):
            if (url := urlsplit(request.url)).path.startswith("/v1/"):
                calls.add(" ".join([url.path, *sorted(parse_qs(url.query))]))

        self.page.on("request", note)
        yield calls
        self.page.remove_listener("request", note)

    def field(self, name):
        return self.page.get_by_label(name, exact=True).filter(visible=True)

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def add_step(self, op):
        adding = self.page.locator(".add-step")  # searching a long form by role takes far longer
        adding.get_by_label("Step to add").select_option(op)
        adding.get_by_role("button", name="Add step").click()
        return self.page.locator(".steps > li").last

    def sees(self, text):
        expect(self.page.locator("body")).to_contain_text(text)

    def sees_status(self, status):
        expect(self.page.locator(".title .status")).to_have_text(status)

    @property
    def job_id(self):
        expect(self.page).to_have_url(re.compile("#/jobs/"))
        return self.page.url.rpartition("/")[2]

    def copy(self, what):
        """The button says so only for a moment, which a look from here could miss."""
        button = self.control(f"Copy {what}")
        button.evaluate(_WATCH_FOR_COPIED)
        button.click()
        wait_until(lambda: button.evaluate("button => button.saidCopied"), "the button to say Copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def download(self, name):
        with self.page.expect_download() as started:
            self.press(f"Download {name}")
        return Path(started.value.path()).read_bytes()

    def request(self):
        """What the form would send, as its curl command has it."""
        return json.loads(shlex.split(self.field("The curl command").text_content())[-1])

    def call(self, module, function, *arguments):
        script = "async ([path, name, values]) => (await import(path))[name](...values)"
        return self.page.evaluate(script, [f"/static/js/{module}.js", function, list(arguments)])

    def overflow(self):
        return self.page.evaluate("Math.max(0, document.documentElement.scrollWidth - innerWidth)")

"""A browser tab, driven by what a person sees in it."""

import json
import re
import shlex
from pathlib import Path

from playwright.sync_api import expect

from tests.support.servers import ROOT

EXAMPLE = str(ROOT / "examples/zero3-llama")


class Visitor:
    """Chromium itself logs each refused request; `refusals` names those that the test brings about."""

    def __init__(self, page, url, refusals=()):
        self.page, self.url, self.complaints = page, url, []

        def note(message):
            is_refusal = message.text.startswith("Failed to load resource")
            if not (is_refusal and any(str(refusal) in message.text for refusal in refusals)):
                self.complaints.append(message.text)

        page.on("console", note)
        page.on("pageerror", lambda error: self.complaints.append(error.stack))

    def go(self, route):
        self.page.goto(f"{self.url}/#/{route}")
        return self

    def press(self, name):
        controls = [self.page.get_by_role(role, name=name, exact=True) for role in ("button", "link")]
        controls[0].or_(controls[1]).last.click()

    def field(self, name):
        return self.page.get_by_label(name, exact=True).filter(visible=True)

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def add_step(self, op):
        self.field("Step to add").select_option(op)
        self.press("Add step")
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
        self.press(f"Copy {what}")
        expect(self.field(f"Copy {what}")).to_have_text("Copied")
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

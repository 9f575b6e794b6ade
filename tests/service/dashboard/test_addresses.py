"""Addresses as they are pasted, and dates far from UTC."""

from datetime import datetime, timedelta

from playwright.sync_api import expect

from tests.service.dashboard.visitor import Visitor


def test_a_jobs_address_may_end_in_a_slash_or_a_space(service, tiny, user):
    job_id = service.submit({"source": tiny})
    for ending in ("/", "%20"):
        expect(user.go("workers/").page.locator("h1")).to_have_text("Workers")
        user.go(f"jobs/{job_id}{ending}").sees_status("Queued")


def test_a_day_is_the_users_own(browser, service, tiny):
    job_id = service.submit({"source": tiny})
    created = datetime.fromisoformat(service.job(job_id)["created_at"])
    zone, hours = ("Etc/GMT+12", -12) if created.hour < 12 else ("Etc/GMT-12", 12)
    with browser.new_context(timezone_id=zone) as context:
        user = Visitor(context.new_page(), service)
        for day, rows in (((created + timedelta(hours=hours)).date(), 1), (created.date(), 0)):
            user.go(f"?q={job_id}&from={day}&to={day}")
            expect(user.page.locator("tbody tr")).to_have_count(rows)
    service.cancel_the_rest()

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.dashboard.visitor import Visitor
from tests.support.servers import find_program
from tests.support.service import Service

PATIENCE_MS = 60_000
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


# Not for the whole session: while Playwright is open its event loop runs, and other tests could not start their own.
@pytest.fixture(scope="module")
def browser():
    program = find_program("chromium", "chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """Its memory budget is tiny, so that a small file takes long enough to watch."""
    with Service(tmp_path_factory.mktemp("dashboard"), memory_budget="8KiB") as service:
        service.start_api(workers=1)
        yield service


@pytest.fixture
def visit(browser):
    """Call with a service and a route. Anything unexpected in the browser's console fails the test."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce")
    context.set_default_timeout(PATIENCE_MS)
    visitors = []

    def open_page(service, route="", **options):
        visitors.append(Visitor(context.new_page(), service.url, **options))
        return visitors[-1].go(route)

    yield open_page
    complaints = [complaint for visitor in visitors for complaint in visitor.complaints]
    context.close()
    assert complaints == []

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from tests.service.dashboard.stage import Stage
from tests.service.dashboard.visitor import KEY, PATIENCE_MS, SCREENS, Visitor
from tests.support.checks import save_model
from tests.support.servers import find_program

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
THRIFTY_FLAGS = ["--disable-gpu", "--disable-software-rasterizer", "--js-flags=--no-opt --no-maglev"]


# Not for the whole session: while Playwright is open its event loop runs, and other tests could not start their own.
@pytest.fixture(scope="package")
def playwright():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as driver:
        yield driver


@pytest.fixture(scope="package")
def browser(playwright):
    program = find_program("chromium-headless-shell", "chromium-headless-shell")
    return playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS + THRIFTY_FLAGS)


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    """A real worker, where a test starts one, has so little memory that a small file takes long enough to watch."""
    with Stage(tmp_path_factory.mktemp("dashboard"), memory_budget="8KiB") as service:
        yield service


@pytest.fixture(scope="package")
def locked(tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("locked"), ["newcomer", "ann", "ben"], api_keys=KEY) as service:
        yield service


@pytest.fixture(scope="package")
def tiny(service):
    return str(save_model(service.folder / "tiny", {"layer.weight": torch.ones(4, 4)}))


@pytest.fixture
def folder(service, tmp_path):
    """A place for this test alone, inside the service's roots."""
    (service.folder / tmp_path.name).mkdir()
    return service.folder / tmp_path.name


@pytest.fixture
def screen():
    return "desktop"


def new_context(browser, screen="desktop"):
    permissions = ["clipboard-read", "clipboard-write"]
    return browser.new_context(viewport=SCREENS[screen], permissions=permissions, reduced_motion="reduce")


@pytest.fixture(scope="package")
def regular(browser, service):
    """Loading the dashboard costs more than most tests do, so they share a tab."""
    return Visitor(new_context(browser).new_page(), service).go("new")


@pytest.fixture
def user(regular, screen, service):
    """At an empty form. A page wider than the screen, or anything in the console, fails the test."""
    regular.page.set_viewport_size(SCREENS[screen])
    yield regular
    faults = regular.faults()
    regular.start_over()
    service.cancel_the_rest()
    assert faults == []


@pytest.fixture
def visit(browser, screen, service):
    """For keys, several tabs or a changed browser: call with a service and a route for a tab in a new profile."""
    visitors = []

    def open_page(service, route="", **options):
        visitors.append(Visitor(context.new_page(), service, **options))
        return visitors[-1].go(route)

    with new_context(browser, screen) as context:
        yield open_page
        faults = [fault for visitor in visitors for fault in visitor.faults()]
    service.cancel_the_rest()
    assert faults == []

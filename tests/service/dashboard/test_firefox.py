"""Every page in the other engine, driven by Marionette: Playwright needs commands that Firefox ESR lacks."""

import pytest
from marionette_driver import By
from marionette_driver.marionette import Marionette

from tests.service.dashboard.stage import save_adapter
from tests.service.dashboard.visitor import PATIENCE_MS
from tests.support.servers import find_program, free_port, wait_until

PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "ui.prefersReducedMotion": 1,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
}


@pytest.fixture
def firefox(tmp_path):
    program, preferences = find_program("firefox-esr", "firefox-esr"), {"browser.download.dir": str(tmp_path)}
    log = str(tmp_path / "log")
    driver = Marionette(bin=program, port=free_port(), headless=True, prefs=PREFERENCES | preferences, gecko_log=log)
    try:
        driver.start_session()
        driver.timeout.implicit = PATIENCE_MS / 1000
        yield driver
    finally:
        driver.instance.close(clean=True)


def test_from_the_form_to_a_download_and_through_every_page(service, tiny, folder, tmp_path, firefox):
    def find(name):
        return firefox.find_element(By.XPATH, f"//*[@id='{name}' or @aria-label='{name}' or text()='{name}']")

    firefox.set_window_rect(width=1280, height=900)
    firefox.navigate(f"{service.url}/#/new?preset=lora")
    find("/recipe/steps/0/adapter/uri").send_keys(save_adapter(folder / "checkpoint-7", 0.01))
    find("/recipe/source/uri").send_keys(tiny)
    find("/recipe/output/uri").send_keys(str(folder / "out"))
    find("Device, timeout, labels and webhook").click()
    for number, (key, value) in enumerate({"run": "firefox", "epoch": "1.0"}.items(), 1):
        find("Add to metadata").click()
        find(f"metadata key {number}").send_keys(key)
        find(f"metadata value {number}").send_keys(value)
    firefox.refresh()
    find("Run job").click()
    find("Cancel job")
    service.work()
    find("Download model.safetensors").click()
    written, saved = (folder / "out/model.safetensors").read_bytes(), tmp_path / "model.safetensors"
    wait_until(lambda: saved.read_bytes() == written, "the download", ignoring=[FileNotFoundError])

    firefox.set_window_rect(width=500, height=900)  # its narrowest, which gets the layout of a phone
    for link, landmark in {
        "epoch=1.0": "Queue",
        "firefox · step 7": "How far the weights moved",
        "Step 7": "Files",
        "Edit and run again": "Steps",
        "Workers": "Queue",
    }.items():
        find(link).click()
        assert find(landmark).is_displayed()
        assert firefox.execute_script("return document.documentElement.scrollWidth <= window.innerWidth"), link

"""Jobs on a real worker, from the form to a download."""

import hashlib
import re
from contextlib import contextmanager

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load

from tests.support.checks import assert_identical, save_model
from tests.support.servers import wait_until


@pytest.fixture(scope="module")
def worker(service):
    process = service.start_worker()
    yield process
    process.terminate()
    process.wait()


@contextmanager
def held_while_writing(service, job_id):
    """The worker stands still in the middle of the job, however slow the browser is."""
    wait_until(lambda: service.job(job_id)["progress"]["bytes_done"], "the first bytes")
    workers = service.processes()
    for process in workers:
        process.suspend()
    try:
        yield
    finally:
        for process in workers:
            process.resume()


def test_from_the_form_through_a_preview_to_a_download(service, worker, user):
    weights = {"encoder.weight": torch.linspace(-1, 1, 2**12), "scratch": torch.ones(3)}
    source, output = save_model(service.folder / "journey", weights), service.folder / "journey-out"
    user.go("new?preset=zero")
    user.field("source").fill(str(source))
    user.field("uri").fill(str(output))
    user.add_step("drop").get_by_label("match").fill("^scratch$")

    user.press("Preview")
    expect(user.card("Plan")).to_contain_text("Removed 1 tensor.")
    expect(user.card("Files to write")).to_contain_text("model.safetensors")
    assert not output.exists()
    user.field("uri").fill(f"{output}/v1")
    expect(user.page.locator(".preview")).to_have_attribute("data-stale", "")

    user.press("Run job")
    user.sees_status("Succeeded")
    user.sees("there is no config")
    expect(user.card("Size by module")).to_contain_text("encoder8.2 kB100.0%")
    expect(user.card("Events")).to_contain_text(f"Wrote {output}/v1.")

    data = user.download("model.safetensors")
    assert_identical(load(data), {"encoder.weight": weights["encoder.weight"].bfloat16()})
    assert user.copy("the SHA-256 of model.safetensors") == hashlib.sha256(data).hexdigest()
    assert user.download("manifest") == (output / "v1/ckptforge.json").read_bytes()


def test_a_running_job_shows_its_pace_stalls_with_its_worker_and_can_be_canceled(service, worker, user):
    source = save_model(service.folder / "long", {"weight": torch.zeros(2**26)})
    user.go("")
    job_id = service.submit({"source": str(source), "output": {"dtype": "float16"}})
    expect(user.page.locator(f"tr[data-key={job_id}]")).to_contain_text(re.compile(r"Writing \d+%.+ left.+B/s"))
    expect(user.card("Workers")).to_contain_text("1 of 1 busy")
    user.press("Busy")
    with held_while_writing(service, job_id):
        user.sees_status("Stalled")
        user.sees(re.compile(r"Writing \d+%.* of 134\.2 MB"))
        assert 0 < user.page.get_by_role("progressbar").evaluate("bar => bar.position") < 1
        expect(user.card("Events")).to_contain_text("Writing 134.2 MB.")
    user.sees_status("Running")
    user.press("Cancel job")
    user.sees_status("Canceled")
    assert service.job(job_id)["status"] == "canceled"
    (source / "model.safetensors").unlink()

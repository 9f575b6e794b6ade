"""Following jobs in the browser, from the form to a download."""

import hashlib
import re
from contextlib import contextmanager

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load

from tests.service.dashboard.visitor import EXAMPLE
from tests.support.checks import assert_identical, read_model, save_model
from tests.support.servers import wait_until

MARKUP = '<img src=x onerror="console.error(1)"><b>&amp;'


@contextmanager
def held_while_writing(service, job_id):
    """The worker stands still in the middle of the job, however slow the browser is."""
    wait_until(lambda: service.job(job_id)["progress"]["bytes_done"], "the first bytes")
    workers = [process for process in service.processes() if process.pid != service.api.pid]
    for process in workers:
        process.suspend()
    try:
        yield
    finally:
        for process in workers:
            process.resume()


def test_from_the_form_through_preview_and_progress_to_a_download(service, visit):
    weights = {"encoder.weight": torch.linspace(-1, 1, 2**22), "scratch": torch.ones(3)}
    source, output = save_model(service.folder / "journey", weights), service.folder / "journey-out"
    user = visit(service, "new?preset=zero")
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
    with held_while_writing(service, user.job_id):
        user.sees(re.compile(r"Writing \d+%.* of 8\.4 MB"))
        assert 0 <= user.page.get_by_role("progressbar").evaluate("bar => bar.position") < 1
    user.sees_status("Succeeded")
    user.sees("there is no config")
    expect(user.card("Size by module")).to_contain_text("encoder8.4 MB100.0%")
    expect(user.card("Events")).to_contain_text("Writing 8.4 MB.")

    data = user.download("model.safetensors")
    assert_identical(load(data), {"encoder.weight": weights["encoder.weight"].bfloat16()})
    assert user.copy("the SHA-256 of model.safetensors") == hashlib.sha256(data).hexdigest()
    assert user.download("manifest") == (output / "v1/ckptforge.json").read_bytes()


def test_a_running_job_shows_its_pace_and_can_be_canceled(service, visit):
    source = save_model(service.folder / "long", {"weight": torch.zeros(2**26)})
    user = visit(service)
    job_id = service.submit({"source": str(source), "output": {"dtype": "float16"}})
    expect(user.page.locator(f"tr[data-key={job_id}]")).to_contain_text(re.compile(r"Writing \d+%.+ left.+B/s"))
    expect(user.card("Workers")).to_contain_text("1 of 1 busy")
    user.press("Busy")
    user.press("Cancel job")
    user.sees_status("Canceled")
    assert service.job(job_id)["status"] == "canceled"
    (source / "model.safetensors").unlink()


def test_a_failure_has_a_remedy_and_can_be_retried_and_edited(service, visit):
    steps = [{"op": "keep", "match": "^model"}, {"op": "drop", "match": "no_such_tensor"}]
    output = f"{service.folder}/edited/{{job_id}}"
    failed = service.run({"source": EXAMPLE, "steps": steps, "output": output}, metadata={"run": "7"})
    user = visit(service, f"jobs/{failed['id']}")
    expect(user.page.get_by_role("alert")).to_contain_text(re.compile("tensor_not_found.*What to do: List the real"))
    expect(user.page.locator("[data-failed] h3")).to_have_text("drop")

    user.press("Retry")
    expect(user.card("Details")).to_contain_text(f"Retry of{failed['id']}")
    user.sees_status("Failed")

    user.press("Edit and run again")
    assert user.request()["recipe"] == {"source": EXAMPLE, "steps": steps, "output": {"uri": output}}
    second = user.field("Step 2")
    user.press("Preview")
    expect(second.get_by_role("alert")).to_contain_text("no_such_tensor")
    second.get_by_label("match").fill("layers")
    user.press("Run job")
    user.sees_status("Succeeded")
    assert service.job(user.job_id)["metadata"] == {"run": "7"}
    assert (service.folder / "edited" / user.job_id / "ckptforge.json").exists()


def test_names_with_markup_stay_text_and_pasted_code_survives_quotes(service, visit):
    weights = {MARKUP: torch.ones(2), "kept": torch.zeros(2)}
    source, output = save_model(service.folder / MARKUP, weights), service.folder / 'it\'s "$(here)" \\n'
    recipe = {"source": str(source), "steps": [{"op": "rename", "match": "^<img", "to": "<img "}]}
    job = service.run({**recipe, "output": str(output)}, metadata={"<i>": MARKUP})
    user = visit(service, f"jobs/{job['id']}")
    for title in ("Recipe", "Size by module"):
        expect(user.card(title)).to_contain_text(MARKUP)
    expect(user.page.locator("main :is(img, b, i)")).to_have_count(0)

    pasted = {}
    exec(user.copy("the code for ckptforge"), pasted)
    assert_identical(pasted["state_dict"], read_model(output))

    user.press(f"<i>={MARKUP}")
    expect(user.page.locator("tbody tr")).to_have_count(1)
    expect(user.page.locator("tbody")).to_contain_text(MARKUP)
    expect(user.page.locator("main :is(img, b, i)")).to_have_count(0)


@pytest.fixture(scope="module")
def converted(service):
    steps = [{"op": "cast", "dtype": "bfloat16", "match": "mlp"}, {"op": "quantize", "scheme": "fp8_dynamic"}]
    return service.run({"source": EXAMPLE, "steps": steps})


def test_the_code_for_transformers_loads_the_whole_model(service, converted, visit):
    pasted = {}
    user, figures = visit(service, f"jobs/{converted['id']}"), converted["result"]["quantization"]
    user.sees(f"{figures['worst_relative_error']:.2%} in {figures['worst_tensor']}")
    exec(user.copy("the code for Transformers"), pasted)
    assert type(pasted["model"]).__name__ == "LlamaForCausalLM"


def test_every_page_fits_a_phone(service, converted, visit):
    user = visit(service)
    user.page.set_viewport_size({"width": 340, "height": 700})
    for route, text in {
        "": "Workers",
        f"jobs/{converted['id']}": "Files",
        f"new?from={converted['id']}": "curl",
    }.items():
        user.go(route).sees(text)
        assert user.overflow() == 0, route


def test_what_is_gone_is_explained(service, visit):
    job = service.run({"source": EXAMPLE, "output": str(service.folder / "gone.safetensors")})
    user = visit(service, f"jobs/{job['id']}", refusals=[404, 410])
    assert user.download("manifest") == (service.folder / "gone.safetensors.ckptforge.json").read_bytes()
    (service.folder / "gone.safetensors").unlink()
    user.press("Download gone.safetensors")
    user.sees("replaced or removed")
    user.go("jobs/job_0").sees("Finished jobs are forgotten")

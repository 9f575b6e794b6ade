"""The page of one job."""

import re

import pytest
import torch
from playwright.sync_api import expect

from tests.service.dashboard.stage import save_adapter
from tests.service.dashboard.visitor import EXAMPLE, on_both_screens
from tests.support.checks import assert_identical, read_model, save_model

MARKUP = '<img src=x onerror="console.error(1)"><b>&amp;'


def test_a_failure_says_why_and_can_be_retried_and_edited(service, user):
    steps = [{"op": "keep", "match": "^model"}, {"op": "drop", "match": "no_such_tensor"}]
    output = f"{service.folder}/edited/{{job_id}}"
    failed = service.run({"source": EXAMPLE, "steps": steps, "output": output}, metadata={"run": "7"})
    user.go(f"jobs/{failed['id']}")
    expect(user.page.get_by_role("alert")).to_contain_text(re.compile("tensor_not_found.*no_such_tensor"))
    expect(user.page.locator("[data-failed] h3")).to_have_text("drop")

    user.have_run("Retry")
    expect(user.card("Details")).to_contain_text(f"Retry of{failed['id']}")
    user.sees_status("Failed")

    user.press("Edit and run again")
    assert user.request()["recipe"] == {"source": EXAMPLE, "steps": steps, "output": {"uri": output}}
    second = user.field("Step 2")
    user.have_run("Preview")
    expect(second.get_by_role("alert")).to_contain_text("no_such_tensor")
    second.get_by_label("match").fill("layers")
    user.have_run()
    user.sees_status("Succeeded")
    assert service.job(user.job_id)["metadata"] == {"run": "7"}
    assert (service.folder / "edited" / user.job_id / "ckptforge.json").exists()


def test_a_hooks_job_is_run_again_from_the_runs_own_checkpoint(service, tiny, folder, user):
    copy, saved = folder / "_ckptforge_held/5", save_adapter(folder / "checkpoint-5", 0.01)
    training = {"run": "a", "step": 5, "saved_at": "2026-03-01T00:00:00Z", "checkpoint": saved}
    steps = [{"op": "merge_lora", "adapter": save_adapter(copy / "files/checkpoint-5", 0.01)}]
    output = f"{folder}/{{job_id}}"
    recipe = {"source": tiny, "steps": steps, "output": {"uri": output, "if_exists": "own_run"}, "training": training}
    job = service.run(recipe, temporary_copy=str(copy), metadata={"save": "0123", "lr": 0.1})
    user.go(f"jobs/{job['id']}").sees_status("Succeeded")
    expect(user.control("Run again")).to_have_count(0)
    user.press("Edit and run again")
    user.sees("It reads the run's own checkpoint")
    recipe = {"source": tiny, "steps": [{"op": "merge_lora", "adapter": saved}], "output": {"uri": output}}
    assert user.request() == {"recipe": recipe, "metadata": {"lr": 0.1}, "timeout_seconds": 86400}


def test_names_with_markup_stay_text_and_pasted_code_survives_quotes(service, user):
    weights = {MARKUP: torch.ones(2), "kept": torch.zeros(2)}
    source, output = save_model(service.folder / MARKUP, weights), service.folder / 'it\'s "$(here)" \\n`a`'
    recipe = {"source": str(source), "steps": [{"op": "rename", "match": "^<img", "to": "<img "}]}
    job = service.run({**recipe, "output": str(output)}, metadata={"<i>": MARKUP})
    user.go(f"jobs/{job['id']}")
    for title in ("Recipe", "Size by module"):
        expect(user.card(title)).to_contain_text(MARKUP)
    expect(user.card("Events")).to_contain_text(f"Wrote {output}.")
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


def test_the_code_for_transformers_loads_the_whole_model(converted, user):
    pasted = {}
    figures = converted["result"]["quantization"]
    user.go(f"jobs/{converted['id']}")
    user.sees(f"{figures['worst_relative_error']:.2%} in {figures['worst_tensor']}")
    exec(user.copy("the code for Transformers"), pasted)
    assert type(pasted["model"]).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize("screen", ["phone"])
def test_every_page_fits_a_phone(converted, user):
    for route, text in {
        "": "Queue",
        f"jobs/{converted['id']}": "Files",
        f"new?from={converted['id']}": "curl",
    }.items():
        user.go(route).sees(text)
        assert user.overflow() == 0, route


def test_what_is_gone_is_explained(service, user):
    job = service.run({"source": EXAMPLE, "output": str(service.folder / "gone.safetensors")})
    user.refusals = [404, 410]
    user.go(f"jobs/{job['id']}")
    assert user.download("manifest") == (service.folder / "gone.safetensors.ckptforge.json").read_bytes()
    with user.slow_service("**/links/*"):
        user.press("Download gone.safetensors")
        (service.folder / "gone.safetensors").unlink()
    user.sees("has been replaced, changed or deleted")
    user.go("jobs/job_0").sees("Old jobs are pruned")


@on_both_screens
def test_a_double_click_on_cancel_only_cancels(service, tiny, folder, user):
    job_id = service.submit({"source": tiny}, metadata={"test": folder.name})
    user.go(f"jobs/{job_id}")
    box = user.control("Cancel job").bounding_box()
    user.page.mouse.click(box["x"] + box["width"] - 12, box["y"] + 12)
    user.sees_status("Canceled")
    retry = user.control("Retry").bounding_box()
    user.page.mouse.click(box["x"] + box["width"] - 12, box["y"] + 12)  # too slow to count as a double click
    user.page.mouse.move(retry["x"] + 12, retry["y"] + 12)
    user.page.mouse.down(click_count=2)
    user.page.mouse.up(click_count=2)
    user.press(f"test={folder.name}")
    expect(user.page.locator("tbody .status")).to_have_text(["Canceled"])


def test_the_code_for_a_model_on_the_hub_names_its_repository_and_branch(user):
    job = {"recipe": {"output": {"uri": "hf://team/chat@runs%2F7"}}, "result": {"files": [{"name": "config.json"}]}}
    code = user.call("lib/snippets", "loadingCode", job)["Transformers"]
    assert code.count('from_pretrained("team/chat", revision="runs/7")') == 2

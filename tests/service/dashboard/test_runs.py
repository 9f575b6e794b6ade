"""A batch, and the run that it belongs to, as one view."""

import re

from playwright.sync_api import expect

from tests.service.dashboard.stage import save_adapter
from tests.service.dashboard.visitor import on_both_screens

pytestmark = on_both_screens


def test_a_batch_from_the_form_shows_its_steps_in_order_and_how_far_each_moved(tiny, folder, user):
    for step, strength in {900: 0.02, 1000: 0.04, 50: 0.01}.items():
        save_adapter(folder / f"run/checkpoint-{step}", strength)
    save_adapter(folder / "run/checkpoint-500", 0.01, layer="other")
    user.press("YAML")
    steps = (
        f"[{{op: merge_lora, adapter: {{uri: {folder}/run, checkpoint: all}}}}, {{op: drop, match: z, optional: on}}]"
    )
    user.page.get_by_role("textbox", name="Recipe").fill(f"source: {tiny}\nsteps: {steps}\noutput: {folder}/{{step}}")
    user.have_run("Preview")
    expect(user.card("Plan")).to_contain_text("Changed 1 tensor")
    user.have_run("Run batch")

    expect(user.page.locator("tbody tr")).to_have_text(
        [
            re.compile(r"Step 50Succeeded\d+ B in .*1 warning.*1%$"),
            re.compile("Step 500Failedtensor_not_found"),
            re.compile("Step 900Succeeded.*2%$"),
            re.compile("Step 1000Succeeded.*4%$"),
        ]
    )
    expect(user.page.locator("h1")).to_have_text(f"{folder.name}/run")
    dots = user.card("How far the weights moved").locator("circle")
    places = dots.evaluate_all("dots => dots.map(dot => ['cx', 'cy'].map(at => parseInt(dot.getAttribute(at))))")
    assert places == [[0, 75], [89, 50], [100, 0]]
    user.page.get_by_text("1 warning").first.click()
    expect(user.page.get_by_text("Skipped.").first).to_be_visible()

    (folder / "900/model.safetensors").unlink()
    user.press("Check the outputs")
    expect(user.page.locator("tbody .tag")).to_have_text(["Output in place", "Output changed", "Output in place"])
    user.press("Step 900")
    user.sees("Output changed")


def test_a_run_gathers_its_jobs_and_a_batch_can_be_canceled(service, tiny, folder, user):
    name = f"{folder.name}/a&b?"
    for step in (20, 100):
        save_adapter(folder / f"checkpoint-{step}", 0.01)
    merging = {"source": tiny, "steps": [{"op": "merge_lora", "adapter": {"uri": str(folder), "checkpoint": "all"}}]}
    batch = service.http.post("/v1/batches", json={"recipe": merging, "metadata": {"run": name}}).json()
    service.submit({"source": tiny}, metadata={"run": name, "step": 30})
    service.submit({"source": tiny}, metadata={"run": name, "step": 40}, dry_run=True)

    user.go("")
    user.press(f"{name} · step 30")
    expect(user.page.locator("tbody .whole-row")).to_have_text(["Step 20", "Step 30", "Step 100"])
    with user.noting_calls() as calls, user.page.expect_response(lambda reply: calls and reply.status == 304):
        user.catch_up()  # a poll that was under way already has not been noted, so its answer does not count
    assert calls == {"/v1/jobs limit order run"}, "nothing for each step"
    expect(user.card("How far the weights moved")).to_have_count(0)
    user.press("Step 20")
    user.press(batch["id"])
    user.press("Cancel the rest")
    expect(user.page.locator("tbody .status")).to_have_text(["Canceled", "Canceled"])
    expect(user.control("Cancel the rest")).to_have_count(0)

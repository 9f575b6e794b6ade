"""What was entered stays until it is sent, and not a moment longer."""

import re

import torch
from playwright.sync_api import expect

from tests.service.dashboard.visitor import on_both_screens
from tests.support.checks import contents, save_model

pytestmark = on_both_screens


def test_a_new_job_takes_nothing_from_the_one_before(tiny, folder, user):
    other = str(save_model(folder / "other", {"other": torch.zeros(2)}))
    user.field("source").fill(tiny)
    user.field("uri").fill(str(folder / "first"))
    user.card("Output").get_by_text("More settings").click()
    user.field("if_exists").select_option("replace")
    expect(user.page.locator(".launch")).to_contain_text(f"Replaces the model at {folder}/first")
    user.have_run()
    user.sees_status("Succeeded")
    first = contents(folder / "first")

    user.press("Edit and run again")
    user.field("uri").fill("elsewhere")
    user.press("Start afresh")
    user.field("source").fill(other)
    assert user.request()["recipe"] == {"source": other, "output": {"uri": str(folder / "first")}}

    user.press("New job")
    expect(user.field("source")).to_be_empty()
    user.field("source").fill(other)
    assert user.request() == {"recipe": {"source": other}}
    user.have_run()
    user.sees_status("Succeeded")
    assert contents(folder / "first") == first


def test_a_preset_keeps_what_was_typed_and_can_be_undone(user):
    typed = "source: s3://runs/a  # mine\nsteps: [{op: merge_lora, adapter: s3://runs/b}]\noutput: {dtype: float16}\n"
    merge = {"op": "merge_lora", "adapter": "s3://runs/b"}
    user.press("YAML")
    text = user.page.get_by_role("textbox", name="Recipe")
    text.fill(typed)
    for title, steps in {
        "Merge a QLoRA": [{"op": "dequantize"}, merge],
        "Quantize to FP8": [merge, {"op": "quantize", "scheme": "fp8_dynamic"}],
        "Consolidate ZeRO": [merge],
    }.items():
        user.page.get_by_role("button", name=title).click()
        user.sees(f"Filled in for “{title}”")
        assert user.request()["recipe"] == {"source": "s3://runs/a", "steps": steps, "output": {"dtype": "float16"}}

    text.fill(typed)
    user.page.get_by_role("button", name="Write GGUF").click()
    expect(text).to_have_value(re.compile("format: gguf"))
    user.press("Undo")
    expect(text).to_have_value(typed)


def test_a_preset_takes_back_only_what_it_added(user):
    user.field("dtype").select_option("bfloat16")
    user.add_step("dequantize")
    for title in ("Consolidate ZeRO", "Merge a QLoRA", "Write GGUF", "Densify blocks"):
        user.page.get_by_role("button", name=title).click()
        user.sees(f"Filled in for “{title}”")
    steps = [{"op": "dequantize"}, {"op": "densify_blockdiag"}]
    assert user.request()["recipe"] == {"steps": steps, "output": {"dtype": "bfloat16"}}


def test_the_warning_names_no_output_that_the_text_has_left_behind(tiny, folder, user):
    launch, text = user.page.locator(".launch"), user.page.get_by_role("textbox", name="Recipe")
    user.press("YAML")
    for name in ("first", "second"):
        text.fill(f"source: {tiny}\noutput: {{uri: {folder}/{name}, if_exists: replace}}")
        expect(launch).not_to_contain_text("/first")
        user.press("Check the text")
        expect(launch).to_contain_text(f"Replaces the model at {folder}/{name}")


def test_a_late_answer_leaves_the_user_where_they_have_gone(service, tiny, user):
    job_id = service.submit({"source": tiny})
    service.cancel_the_rest()
    for route, button, path in ((f"jobs/{job_id}", "Retry", "retry"), (f"new?from={job_id}", "Run job", "v1/jobs")):
        with user.slow_service(f"**/{path}"):
            pressed = user.go(route).control(button).element_handle()
            pressed.click()
            user.press("New job")
            expect(user.field("source")).to_be_empty()
        user.wait_until(lambda pressed=pressed: not pressed.get_attribute("aria-busy"), "the answer")
        assert user.page.evaluate("location.hash") == "#/new"


def test_a_draft_outlasts_a_reload_and_a_look_at_its_preview(tiny, user):
    user.field("source").fill(tiny)
    user.page.get_by_text("Device, timeout").click()
    user.field("device").select_option("cuda")
    user.field("timeout_seconds").fill("90")
    user.press("Add to metadata")
    user.field("metadata key 1").fill("epoch")
    user.field("metadata value 1").fill("1.0")
    wanted = {"recipe": {"source": tiny}, "device": "cuda", "timeout_seconds": 90, "metadata": {"epoch": 1.0}}

    user.page.reload()
    user.have_run("Preview")
    user.press("Open")
    user.press("Edit and run")
    assert user.request() == wanted
    expect(user.field("metadata value 1")).to_have_value("1.0")

    user.press("Start afresh")
    assert user.request() == {}
    user.press("Undo")
    user.press("YAML")
    user.page.get_by_role("textbox", name="Recipe").fill("source: [half a")
    user.page.reload()
    expect(user.page.get_by_role("textbox", name="Recipe")).to_have_value("source: [half a")


def test_a_value_keeps_its_line_breaks(user):
    step = user.add_step("set_config")
    step.get_by_label("key 1").fill("chat_template")
    step.get_by_label("value 1").fill("{{ user }}\n{{ assistant }}\n")
    user.page.reload()
    step.get_by_label("value 1").press("Control+End")
    user.page.keyboard.type("end\n")
    assert user.request()["recipe"]["steps"][0]["values"] == {"chat_template": "{{ user }}\n{{ assistant }}\nend\n"}


def test_comments_outlast_a_look_at_another_view(user):
    typed = "# for the paper\nsource: s3://runs/a  # mine\n"
    text = user.page.get_by_role("textbox", name="Recipe")

    def show(*views):
        for view in views:
            user.press(view)
            expect(user.control(view)).to_have_attribute("aria-pressed", "true")

    show("YAML")
    text.fill(typed)
    show("JSON", "Form")
    user.page.reload()
    show("YAML")
    expect(text).to_have_value(typed)

    show("Form")
    user.field("source").fill("s3://runs/b")
    show("YAML")
    expect(text).to_have_value("source: s3://runs/b\n")

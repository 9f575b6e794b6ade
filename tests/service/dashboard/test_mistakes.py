"""A mistake is marked where it is, with advice that works."""

import re

import pytest
import torch
from playwright.sync_api import expect

from tests.service.dashboard.stage import save_adapter
from tests.service.dashboard.visitor import EXAMPLE, on_both_screens
from tests.support.checks import save_model


def test_errors_appear_beside_their_fields(user):
    user.refusals = [422]
    user.go("new?preset=positions")
    user.field("length").fill("long")
    user.press("Run job")
    expect(user.field("source")).to_be_focused()
    for name, message in {"source": "This is required", "length": "valid integer"}.items():
        expect(user.field(name)).to_have_attribute("aria-invalid", "true")
        expect(user.field(name).locator("+ .fault")).to_contain_text(message)

    user.field("source").fill("https://example.com/model")
    expect(user.page.locator(".fault")).to_have_count(1)
    user.field("length").fill("")
    user.press("Run job")
    expect(user.field("source").locator("+ .fault")).to_contain_text("Use a path, s3:// or hf://")
    expect(user.field("Step 1").get_by_role("alert")).to_contain_text("exactly one of length")


@on_both_screens
def test_a_fault_in_the_text_is_marked_on_its_line_and_the_text_is_kept(user):
    user.refusals = [422]
    user.press("YAML")
    area = user.page.get_by_role("textbox", name="Recipe")
    steps = "steps:\n- op: keep\n  match: a\n\n- match: b\n  op: drop\n"
    for text, line, complaint in [
        ("source: a\ndevice: cuda\n", "device: cuda", "Line 2, device: Unknown key."),
        (f"source: a\n{steps}  optinal: true\n", "  optinal: true", "Line 8, steps.1.optinal: Unknown key. Did you"),
        ('{\n "source": "a",\n "output": {\n  "source": 1\n }\n}', '  "source": 1', "Line 4, output.source"),
        ("source: a\n\tsteps: []", "\tsteps: []", "at line 2"),
    ]:
        area.fill(text)
        user.press("Form")
        expect(user.page.get_by_role("alert")).to_contain_text([complaint])
        expect(user.card("Recipe").get_by_role("alert")).to_have_count(1)
        expect(area).to_be_focused()
        expect(area).to_have_value(text)
        assert area.evaluate("area => area.value.slice(area.selectionStart, area.selectionEnd)") == line
    user.press("Discard the typed changes")
    expect(area).to_have_value("source: ''\n")


@on_both_screens
def test_two_rows_with_one_key_are_marked_and_neither_wins(tiny, user):
    user.field("source").fill(tiny)
    step = user.add_step("set_config")
    user.press("Add to values")
    for row in (1, 2):
        step.get_by_label(f"key {row}").fill("vocab_size")
        step.get_by_label(f"value {row}").fill(str(row))
    user.page.reload()
    user.press("Run job")
    expect(step.get_by_label("key 2")).to_be_focused()
    expect(step.get_by_role("alert")).to_have_text("Row 1 sets vocab_size already. Remove one of them.")
    user.press("Remove row 2 of values")
    expect(step.get_by_role("alert")).to_have_count(0)
    assert user.request()["recipe"]["steps"][0]["values"] == {"vocab_size": 1}


@on_both_screens
def test_an_output_is_trimmed_and_its_ending_sets_the_format(user):
    user.field("format").select_option("peft")
    user.field("uri").fill(" s3://models/a.pt ")
    expect(user.field("format")).to_have_value("torch")
    assert user.request()["recipe"]["output"] == {"uri": "s3://models/a.pt", "format": "torch"}
    user.field("uri").fill("s3://models/a.pt-tuned ")
    user.field("source").focus()
    expect(user.field("uri")).to_have_value("s3://models/a.pt-tuned")
    assert user.request()["recipe"]["output"] == {"uri": "s3://models/a.pt-tuned", "format": "peft"}


@on_both_screens
def test_a_slow_service_shows_as_busy_and_an_outdated_preview_as_stale(service, tiny, user):
    stale = user.page.get_by_text("The recipe has changed since this preview")
    user.field("source").fill(tiny)
    with user.slow_service("**/v1/jobs"):
        user.press("Preview")
        user.sees("Asking for a preview…")
        user.field("dtype").select_option("float16")
    expect(stale).to_be_visible()
    user.field("dtype").select_option("default")
    expect(stale).to_have_count(0)

    with user.slow_service("**/v1/jobs") as held:
        user.press("Run job")
        user.sees("Submitting…")
        expect(user.control("Run job")).to_have_attribute("aria-busy", "true")
        user.press("Run job")
    user.sees_status("Queued")
    assert len(held) == 1


@on_both_screens
def test_a_forbidden_location_is_marked_in_the_form_and_in_the_text(tiny, user):
    user.refusals = [403, 422]
    user.go("new?preset=lora")
    fields = [user.field(name) for name in ("source", "adapter", "uri")]
    for field in fields:
        field.fill("/forbidden")
    for field in fields:
        user.press("Run job")
        expect(field.locator("+ .fault")).to_contain_text("/forbidden is outside")
        expect(user.page.get_by_role("alert")).to_have_count(1)
        field.fill(tiny)
    user.field("uri").fill(f"{tiny}-{{step}}")
    user.press("Run job")
    expect(user.field("uri").locator("+ .fault")).to_contain_text("does not tell its step")

    user.press("YAML")
    user.page.get_by_role("textbox", name="Recipe").fill(f"source:\n  uri: {tiny}\n  base: /forbidden\n")
    user.press("Preview")
    expect(user.card("Recipe").get_by_role("alert")).to_contain_text("Line 3, source.base.uri: /forbidden is outside")


@pytest.fixture
def mishaps(service, tiny, folder):
    """For each: a recipe, the advice that its error gives, and the field and value that follow that advice."""
    (folder / "taken").mkdir()
    (folder / "taken/notes.txt").write_text("mine")
    other = str(save_model(folder / "other", {"other.weight": torch.ones(4, 4)}))
    merge = {"op": "merge_lora", "adapter": save_adapter(folder / "adapter", 0.01)}
    llama = service.run({"source": EXAMPLE})["recipe"]["output"]["uri"]
    return [
        ({"source": tiny, "output": str(folder / "taken")}, "Choose a new location", "uri", str(folder / "new")),
        ({"source": other, "steps": [merge]}, "the model that it was trained on, as the source", "source", tiny),
        ({"source": {"uri": other, "base": llama}}, "Give the model that was trained as base", "base", other),
    ]


@on_both_screens
def test_following_an_errors_advice_helps(service, tiny, folder, mishaps, user):
    for recipe, advice, field, value in mishaps:
        user.go(f"jobs/{service.run(recipe)['id']}")
        expect(user.page.get_by_role("alert")).to_contain_text(advice)
        user.press("Edit and run again")
        user.field(field).first.fill(value)
        user.have_run()
        user.sees_status("Succeeded")

    weights = folder / "other/model.safetensors"
    content = weights.read_bytes()
    weights.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize {len(content)}\n")
    user.go(f"jobs/{service.run({'source': str(weights.parent)})['id']}")
    expect(user.page.get_by_role("alert")).to_have_text(re.compile(r"itself\.Run git lfs pull in its repository\.$"))
    weights.write_bytes(content)
    user.have_run("Retry")
    user.sees_status("Succeeded")

"""The form for a new job, and the request that it makes."""

import json
import subprocess

import yaml
from playwright.sync_api import expect

from ckptforge.recipe import Recipe
from ckptforge.recipe.documents import parse_document
from ckptforge.recipe.steps.catalog import STEP_BY_OP
from tests.service.dashboard.visitor import EXAMPLE

AWKWARD = [
    "",
    " a ",
    "no",
    "Null",
    "1e3",
    "0x1F",
    "1:30",
    "2026-01-01",
    "~",
    "a: b",
    "a #b",
    "s3:",
    "- x",
    "it's",
    "{x}",
]
AWKWARD += ["\\.w$", '"', "a\nb", "\t", "é😀", "\x85\u2028\x7f", "<<", "=", ".inf"]


def fill(editor, name, value):
    if isinstance(value, dict):
        [(key, item)] = value.items()
        editor.get_by_label(f"{name} key 1").fill(key)
        editor.get_by_label(f"{name} value 1").fill(json.dumps(item))
    elif name == "others":
        editor.get_by_label("others 1", exact=True).fill(value[0])
    elif (control := editor.get_by_label(name, exact=True)).evaluate("control => control.matches('select')"):
        control.select_option(value)
    else:
        control.fill(", ".join(map(str, value)) if isinstance(value, list) else str(value))


def test_every_steps_example_can_be_entered_and_survives_each_view(user):
    examples = [step.model_json_schema()["examples"][0] for step in STEP_BY_OP.values()]
    user.field("source").fill("s3://runs/a")
    for example in examples:
        editor = user.add_step(example["op"])
        for name, value in example.items():
            if name != "op":
                fill(editor, name, value)
    recipe = {"source": "s3://runs/a", "steps": examples}
    assert user.request() == {"recipe": recipe}

    user.press("YAML")
    text = user.page.get_by_role("textbox", name="Recipe")
    assert yaml.safe_load(text.input_value()) == recipe
    text.fill(text.input_value() + "verify: finite\n")
    user.press("Form")
    expect(user.field("finite")).to_be_checked()
    user.press("JSON")
    assert json.loads(text.input_value()) == {**recipe, "verify": ["finite"]}
    assert '"rope_parameters.factor": 4.0' in text.input_value()


def test_a_step_that_only_the_schema_knows_gets_a_form(service, visit):
    document = service.get("/openapi.json")
    schemas = document["components"]["schemas"]
    properties = {"op": {"const": "prune"}, "share": {"type": "number"}, "by": {"enum": ["row", "head"]}}
    schemas["Prune"] = {"description": "Zero the smallest.", "properties": properties, "required": list(properties)}
    schemas["Recipe"]["properties"]["steps"]["items"]["discriminator"]["mapping"]["prune"] = "#/Prune"
    user = visit(service)
    user.page.route("**/openapi.json", lambda route: route.fulfill(json=document))
    editor = user.go("new").add_step("prune")
    fill(editor, "share", 0.5)
    fill(editor, "by", "head")
    assert user.request()["recipe"]["steps"] == [{"op": "prune", "share": 0.5, "by": "head"}]


def test_each_preset_is_a_valid_recipe_and_keeps_the_source(user):
    user.field("source").fill("s3://runs/a")
    ops = []
    for preset in user.field("Presets").get_by_role("button").all():
        preset.click()
        expect(preset).to_have_attribute("aria-pressed", "true")
        recipe = Recipe.parse(user.request()["recipe"])
        ops.append(" ".join([*(step.op for step in recipe.steps), recipe.output.quantization or recipe.output.format]))
    assert ops == [
        "safetensors",
        "merge_lora safetensors",
        "dequantize merge_lora safetensors",
        "quantize safetensors",
        "q8_0",
        "interpolate_positions safetensors",
        "densify_blockdiag safetensors",
    ]


def test_steps_move_and_go_by_keyboard(user):
    user.go("new?preset=lora")
    user.add_step("fold_norm")
    user.add_step("keep").get_by_label("match").fill("a")
    for name in ("Move up", "Remove"):
        user.field("Step 3").get_by_role("button", name=name).press("Enter")
    assert user.request()["recipe"]["steps"] == [{"op": "merge_lora"}, {"op": "keep", "match": "a"}]
    expect(user.field("Step to add")).to_be_focused()


def test_the_curl_command_makes_the_same_job_in_a_real_shell(user):
    typed = 'it\'s "$HOME" `pwd` $(pwd) \\n ! é'
    user.field("source").fill(EXAMPLE)
    user.card("Source").get_by_text("How to read source").click()
    user.field("tag").fill(typed)
    user.page.get_by_text("Device, timeout").click()
    user.field("device").select_option("cuda")
    user.press("Add to metadata")
    fill(user.page, "metadata", {"step": 500})
    reply = subprocess.run(["sh", "-c", user.copy("the curl command")], capture_output=True, check=True)
    job = json.loads(reply.stdout)
    assert (job["recipe"]["source"]["tag"], job["device"], job["metadata"]) == (typed, "cuda", {"step": 500})


def test_yaml_reads_back_as_it_was_written(user):
    document = {"keys": dict.fromkeys(AWKWARD, 1.5), "nested": [AWKWARD, [], {}, {"a": [None, True]}]}
    assert parse_document(user.call("lib/yaml", "toYaml", document)) == document

import pytest

from ckptforge import Recipe
from ckptforge.hooks.template import Template
from ckptforge.recipe.numbering import one_for_each_save, with_step_filled_in
from ckptforge.storage import Storage
from ckptforge.storage.file_names import TRACKER
from ckptforge_workers import convert
from tests.support.checks import assert_identical, read_model, refused
from tests.support.teams import save_run, weights_at


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_run(tmp_path / "trainer", [5, 20])
    for folder in ("zero/global_step3", "zero/global_step10", "zero/best", "plain", "titan/checkpoint/step-7"):
        (tmp_path / folder).mkdir(parents=True)
    for step in (1, 2, 3):
        (tmp_path / f"megatron/iter_{step:07}").mkdir(parents=True)
    (tmp_path / "zero/latest").write_text("global_step3\r\n")
    (tmp_path / "megatron" / TRACKER).write_text("2")


def recipe(source, adapter=None, **fields):
    steps = [{"op": "merge_lora", "adapter": adapter}] if adapter else []
    return Recipe.parse({"source": source, "steps": steps, "output": "/out/{step}", **fields}).absolute()


@pytest.mark.parametrize(
    ("source", "step", "pinned"),
    [
        ("trainer/checkpoint-5", 5, (None, None)),
        ("trainer/checkpoint-5/model.safetensors", 5, (None, None)),
        ({"uri": "trainer", "checkpoint": 5}, 5, (5, None)),
        ({"uri": "trainer", "checkpoint": "latest"}, 20, (20, None)),
        ({"uri": "zero", "tag": "global_step10"}, 10, (None, "global_step10")),
        ("zero", 3, (None, "global_step3")),
        ({"uri": "zero", "checkpoint": "latest"}, 3, (None, "global_step3")),
        ("megatron", 2, (2, None)),
    ],
)
def test_the_step_is_filled_in_and_its_save_is_pinned(source, step, pinned):
    filled = with_step_filled_in(recipe(source), Storage())
    assert (filled.output.uri, (filled.source.checkpoint, filled.source.tag)) == (f"/out/{step}", pinned)


def test_an_adapter_or_a_hook_may_tell_the_step():
    saved = {"run": "a", "step": "best", "saved_at": 0}
    assert with_step_filled_in(recipe("hf://org/base", "trainer/checkpoint-20"), Storage()).output.uri == "/out/20"
    assert with_step_filled_in(recipe("plain", training=saved), Storage()).output.uri == "/out/best"


@pytest.mark.parametrize(
    ("source", "adapter", "mention"),
    [
        ("plain", None, "does not tell its step"),
        ("trainer", None, "Give `checkpoint`"),
        ({"uri": "zero", "tag": "best"}, None, "does not tell its step"),
        ("trainer/checkpoint-5", "trainer/checkpoint-20", "steps 5, 20"),
        ({"uri": "trainer", "checkpoint": "all"}, None, "makes a batch"),
    ],
)
def test_a_step_that_is_not_known_is_refused(source, adapter, mention):
    with refused("invalid_recipe", mention):
        with_step_filled_in(recipe(source, adapter), Storage())


@pytest.mark.parametrize(
    ("run", "choices"),
    [
        ("trainer", {5: (5, None), 20: (20, None)}),
        ("zero", {3: (None, "global_step3"), 10: (None, "global_step10")}),
        ("megatron", {1: (1, None), 2: (2, None)}),  # the third may still be being written
        ("titan", {7: (7, None)}),
    ],
)
def test_all_is_each_save_of_a_source_or_of_an_adapter(run, choices):
    every = {"uri": run, "checkpoint": "all"}
    for whole, part in [
        (recipe(every), lambda it: it.source),
        (recipe("plain", every), lambda it: it.steps[0].adapter),
    ]:
        recipes = one_for_each_save(whole, Storage())
        assert [(it.output.uri, (part(it).checkpoint, part(it).tag)) for it in recipes.values()] == [
            (f"/out/{step}", choice) for step, choice in choices.items()
        ]


@pytest.mark.parametrize("name", ["checkpoint-{step}", "checkpoint_{step}", "step-{step}", "checkpoints/step_{step}"])
@pytest.mark.parametrize("run", ["trainer", "zero", "megatron", "titan"])
def test_outputs_in_a_runs_folder_are_not_its_saves(run, name):
    every, latest = (recipe({"uri": run, "checkpoint": word}) for word in ("all", "latest"))
    before = one_for_each_save(every, Storage()), with_step_filled_in(latest, Storage())
    place = f"{run}/{name.replace('checkpoint-', 'iter_') if run == 'trainer' else name}"
    for step in (5, 20):
        convert({"source": f"trainer/checkpoint-{step}", "output": place})
    assert (one_for_each_save(every, Storage()), with_step_filled_in(latest, Storage())) == before


def test_outputs_alone_are_a_run():
    for step in (5, 20):
        convert({"source": f"trainer/checkpoint-{step}", "output": "out/step-{step}"})
    assert list(one_for_each_save(recipe({"uri": "out", "checkpoint": "all"}), Storage())) == [5, 20]


def test_a_conversion_in_this_process_fills_it_in_too(tmp_path):
    convert({"source": {"uri": "trainer", "checkpoint": "latest"}, "output": "out/{step}"})
    assert_identical(read_model(tmp_path / "out/20"), weights_at(20))
    with refused("invalid_recipe", "{step}"):
        convert({"source": "out/20", "output": "out/{step}"})
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["20"]


@pytest.mark.parametrize(
    "name", ["{step:06d}", "{Step}", "{ step }", "{{step}}", "{run}-{step}", "{job-id}", "{step} "]
)
def test_a_slip_in_an_output_is_refused_by_a_job_a_batch_and_a_hook(name):
    uri, cause = f"/out/{name}", "a space" if name.endswith(" ") else "filled in"
    with refused("invalid_recipe", cause):
        convert({"source": "trainer/checkpoint-5", "output": f".{uri}"})
    with refused("invalid_recipe", cause):
        one_for_each_save(recipe({"uri": "trainer", "checkpoint": "all"}, output=uri), Storage())
    with refused("invalid_recipe", cause):
        Template({"output": uri})


def test_other_braces_are_part_of_a_name():
    assert with_step_filled_in(recipe("zero", output="/{7b}/{step}"), Storage()).output.uri == "/{7b}/3"

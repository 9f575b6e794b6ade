"""Finding one model's tensors under another's names."""

import pytest
import torch

from ckptforge_workers import load
from ckptforge_workers.naming import matching, unwrap
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.steps.lora.models import Run, causal, image_and_prompt, llava


@pytest.mark.parametrize("build", [llava, lambda: causal("mixtral", num_local_experts=3)], ids=["llava", "mixtral"])
def test_standard_names(tmp_path, build):
    model = build()
    model.save_pretrained(tmp_path / "saved")
    wrapped = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    for source in (save_model(tmp_path / "run", wrapped, model.config.to_dict()), tmp_path / "saved"):
        assert_identical(load(source, [{"op": "standard_names"}]), read_model(tmp_path / "saved"))


def test_standard_names_needs_a_config_and_no_adapter(run):
    with refused("unsupported_feature", "merge_lora"):
        load(run.save_state_dict(), [{"op": "standard_names"}])
    (run.base / "config.json").unlink()
    with refused("ambiguous_input", "config.json"):
        load(run.base, [{"op": "standard_names"}])


@pytest.mark.parametrize(
    ("name", "bare"),
    [
        ("module.base_model.model.fc.base_layer.weight", "fc.weight"),
        ("_orig_mod.layers.0._fsdp_wrapped_module._checkpoint_wrapped_module.fc.bias", "layers.0.fc.bias"),
        ("_forward_module.model.base_model.model.head.original_module.weight", "head.weight"),
        ("encoder.module.my_base_layer.weight", "encoder.module.my_base_layer.weight"),
    ],
)
def test_unwrap(name, bare):
    assert unwrap(name) == bare


def match_names(names, among):
    return matching.match_names(names, {name: name for name in among})


def test_a_first_segment_is_added_or_removed():
    assert match_names(["transformer.h.0.weight"], ["h.0.weight"]) == {"transformer.h.0.weight": "h.0.weight"}
    assert match_names(["h.0.weight"], ["transformer.h.0.weight"]) == {"h.0.weight": "transformer.h.0.weight"}


def test_towers_are_never_guessed():
    assert match_names(["text.fc.weight"], ["vision.fc.weight"]) == {}
    with refused("ambiguous_input", "text.fc.weight", "vision.fc.weight"):
        match_names(["fc.weight"], ["text.fc.weight", "vision.fc.weight"])


def test_an_older_vision_tower_is_found(tmp_path):
    run = Run.of(tmp_path, llava())
    older = {
        name.replace("vision_tower.", "vision_tower.vision_model."): item for name, item in read_model(run.base).items()
    }
    save_model(run.base, older)
    run.check(inputs=image_and_prompt())
    assert read_model(run.output).keys() == older.keys()


def test_a_base_splits_and_fuses_experts_as_it_stores_them(tmp_path):
    trained, untrained = (causal("mixtral", num_local_experts=3) for _ in range(2))
    for name, model in (("trained", trained), ("base", untrained)):
        model.save_pretrained(tmp_path / name / "apart")
        save_model(tmp_path / name / "fused", model.state_dict(), model.config.to_dict())
    for given, stored in (("fused", "apart"), ("apart", "fused")):
        got = load({"uri": tmp_path / "trained" / given, "base": tmp_path / "base" / stored})
        assert_identical(got, read_model(tmp_path / "trained" / stored))


def test_some_experts_alone_go_into_their_base(tmp_path):
    causal("mixtral", num_local_experts=3).save_pretrained(tmp_path / "base")
    stored = read_model(tmp_path / "base")
    trained = {name: torch.randn_like(tensor) for name, tensor in stored.items() if ".experts.1." in name}
    got = load({"uri": save_model(tmp_path / "run", trained), "base": tmp_path / "base"})
    assert_identical(got, stored | trained)

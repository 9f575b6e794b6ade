import pytest
import torch
import transformers as hf

from ckptforge_workers import load
from tests.support.checks import assert_identical, refused, save_model
from tests.workers.steps.kit import DECODER, Run, build, saved

TENSORS = {"m.m.a": torch.randn(64), "m.b": torch.randn(2), "b": torch.arange(3)}


@pytest.fixture
def source(tmp_path):
    return save_model(tmp_path / "in", TENSORS, {"factor": 4, "flag": 1, "rope": None})


@pytest.mark.parametrize(
    ("step", "origins"),
    [
        ({"op": "keep", "match": r"\.b"}, {"m.b": "m.b"}),
        ({"op": "drop", "match": "b"}, {"m.m.a": "m.m.a"}),
        ({"op": "rename", "match": r"^(m\.)?(b)$", "to": r"\2\1x"}, {"m.m.a": "m.m.a", "bm.x": "m.b", "bx": "b"}),
        ({"op": "rename", "match": "^", "to": "m."}, {"m.m.m.a": "m.m.a", "m.m.b": "m.b", "m.b": "b"}),
        ({"op": "strip_prefix", "prefix": "m.m."}, {"a": "m.m.a", "m.b": "m.b", "b": "b"}),
    ],
)
def test_names_change_and_values_do_not(source, step, origins):
    assert_identical(load(source, [step]), {name: TENSORS[origin] for name, origin in origins.items()})


def test_a_prefix_is_stripped_once(source):
    assert list(load(source, [{"op": "keep", "match": "a"}, {"op": "strip_prefix", "prefix": "m."}])) == ["m.a"]


def test_casts_win_over_the_output_dtype_skip_integers_and_round_once(source):
    steps = [{"op": "cast", "dtype": name, "match": "a"} for name in ("bfloat16", "float16")]
    want = {"m.m.a": TENSORS["m.m.a"].half(), "m.b": TENSORS["m.b"].bfloat16(), "b": TENSORS["b"]}
    assert_identical(load(source, steps, dtype="bfloat16"), want)


def test_quantized_floats_are_cast_only_by_name(tmp_path):
    packed = {"fc.w": torch.ones(2, 2).to(torch.float8_e4m3fn), "fc.scale": torch.ones(1), "kv.k_scale": torch.ones(1)}
    plain = {"fc.bias": torch.ones(2), "norm.gain": torch.ones(2)}
    source = save_model(tmp_path, packed | plain, {"quantization_config": {"bits": 8}})
    for got in (load(source, [{"op": "cast", "dtype": "float16"}]), load(source, dtype="float16")):
        assert_identical(got, packed | {name: tensor.half() for name, tensor in plain.items()})
    assert load(source, [{"op": "cast", "dtype": "float16", "match": "w"}])["fc.w"].dtype == torch.float16


def test_set_config_takes_dotted_keys_and_leaves_the_recipe_as_written(source):
    run = Run(source, {"op": "set_config", "values": {"rope.factor": 2.0, "new": {"a": 1}, "new.b": None}})
    assert run.config == {"factor": 4, "flag": 1, "rope": {"factor": 2.0}, "new": {"a": 1, "b": None}}
    assert run.manifest.model_dump()["recipe"]["steps"][0]["values"]["new"] == {"a": 1}


def test_set_config_changes_a_type_alone(source):
    config = Run(source, {"op": "set_config", "values": {"factor": 4.0, "flag": True}}).config
    assert (type(config["factor"]), type(config["flag"])) == (float, bool)


def test_untying_a_head_that_is_not_stored_stores_it(tmp_path):
    model = build("LlamaForCausalLM", tie_word_embeddings=True)
    run = Run(saved(model, tmp_path / "in"), {"op": "set_config", "values": {"tie_word_embeddings": False}})
    assert_identical(run.tensors, model.state_dict())
    assert not run.warnings


@pytest.mark.parametrize(
    "step",
    [
        {"op": "keep", "match": "zzz"},
        {"op": "drop", "match": "zzz"},
        {"op": "rename", "match": "zzz", "to": "y"},
        {"op": "strip_prefix", "prefix": "zzz."},
        {"op": "cast", "dtype": "float16", "match": "zzz"},
        {"op": "densify_blockdiag", "match": "zzz"},
        {"op": "split_frozen", "tensors": "zzz", "at": 1},
        {"op": "fuse", "parts": ["zzz", "y"], "into": "x"},
        {"op": "split", "fused": "zzz", "parts": ["x", "y"]},
    ],
    ids=lambda step: step["op"],
)
def test_a_step_that_selects_nothing_fails_unless_it_is_optional(source, step):
    with refused("tensor_not_found", "zzz"):
        Run(source, step)
    run = Run(source, {**step, "optional": True})
    assert_identical(run.tensors, TENSORS)
    assert "zzz" in run.warnings


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ({"op": "strip_prefix", "prefix": "m."}, "named b"),
        ({"op": "strip_prefix", "prefix": "m"}, "'m.'"),
        ({"op": "rename", "match": ".+", "to": "same"}, "named same"),
        ({"op": "rename", "match": "^b$", "to": ""}, "not a valid name"),
        ({"op": "rename", "match": "b", "to": r"\3"}, "replacement"),
        ({"op": "set_config", "values": {"factor.x": 1}}, "not a mapping"),
        ({"op": "set_config", "values": {"rope.": 1}}, "stray dot"),
    ],
)
def test_contradictions_are_refused(source, step, words):
    with refused("invalid_recipe", words):
        load(source, [step])


@pytest.mark.parametrize(
    ("config", "place"),
    [
        (hf.Gemma3TextConfig(**DECODER, layer_types=["sliding_attention", "full_attention"]), ".full_attention"),
        (hf.LlavaConfig(text_config={**DECODER, "model_type": "llama"}), "text_config."),
    ],
    ids=["by layer", "by tower"],
)
def test_rope_settings_are_refused_where_the_model_does_not_look(tmp_path, config, place):
    source = save_model(tmp_path / "in", TENSORS, config.to_dict())
    scaling = {"rope_parameters.rope_type": "linear", "rope_parameters.factor": 4.0}
    for values in (scaling, {"rope_theta": 5.0}):
        with refused("invalid_recipe", "no effect", place):
            load(source, [{"op": "set_config", "values": values}])
    section = f"rope_parameters{place}" if place.startswith(".") else f"{place}rope_parameters"
    values = {f"{section}.rope_type": "linear", f"{section}.factor": 4.0}
    assert_identical(load(source, [{"op": "set_config", "values": values}]), TENSORS)

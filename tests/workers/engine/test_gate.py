"""A folder with a config loads whole, or is not written."""

import json

import pytest
import torch
import transformers as hf

from ckptforge_workers import convert, plan
from ckptforge_workers.engine.inspection import inspect_source
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.steps.kit import DECODER, ENCODER, GATE_UP, Run, allowed, assert_same_logits, build, reloaded, saved

LLAMA = "LlamaForCausalLM"


def folder_of(path, model, change=lambda tensors: tensors, **config):
    """A state dict beside the config, as a training script leaves them."""
    path.mkdir()
    document = {**model.config.to_dict(), "architectures": [type(model).__name__], **config}
    (path / "config.json").write_text(json.dumps(document))
    torch.save(change(dict(model.state_dict())), path / "model.pt")
    return path


def without(*words):
    return lambda tensors: {name: item for name, item in tensors.items() if not any(word in name for word in words)}


@pytest.mark.parametrize(
    ("change", "config", "error", "words"),
    [
        (without("layers.1."), {}, "incomplete_checkpoint", "layers.1.self_attn.q_proj.weight"),
        (without("lm_head"), {}, "incomplete_checkpoint", "lm_head.weight"),
        (lambda tensors: tensors | {"lm_head.weight": torch.ones(0)}, {}, "incomplete_checkpoint", "empty"),
        (without(), {"intermediate_size": 8}, "shape_mismatch", "[24, 16], where the config makes it [8, 16]"),
        (without(), {"hidden_act": "none_such"}, "corrupt_checkpoint", "none_such"),
        (lambda tensors: tensors | {"model.norm.lora_A.weight": torch.ones(1, 2)}, {}, "ambiguous_input", "merge_lora"),
        (lambda tensors: tensors | {"norm.weight": torch.ones(16)}, {}, "ambiguous_input", "both be loaded"),
    ],
)
def test_what_would_not_load_is_refused_in_a_dry_run_too(tmp_path, change, config, error, words):
    source = folder_of(tmp_path / "in", build(LLAMA), change, **config)
    with refused(error, words):
        plan({"source": source})
    assert words in inspect_source({"uri": source}).check
    assert allowed("unloadable", error, words, source).manifest.check.model_class is None
    assert convert({"source": source, "output": tmp_path / "alone.pt"}).check.reason == "the output is one file"


@pytest.mark.parametrize(
    ("built", "stated", "words"),
    [({}, {"num_hidden_layers": 1}, "layers.1"), ({"attention_bias": True}, {"attention_bias": False}, "proj.bias")],
)
def test_weights_that_the_config_leaves_out_are_refused(tmp_path, built, stated, words):
    allowed("unused_tensors", "ambiguous_input", words, folder_of(tmp_path / "in", build(LLAMA, **built), **stated))


def test_a_spare_head_is_written_and_named(tmp_path):
    run = Run(folder_of(tmp_path / "in", build(LLAMA), lambda tensors: tensors | {"v_head.weight": torch.ones(1, 16)}))
    assert (run.manifest.check.model_class, run.manifest.check.unused) == (LLAMA, ["v_head.weight"])
    assert "v_head.weight" in run.tensors


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "net.", "_forward_module.student.backbone."])
def test_wrapped_names_in_memory_become_those_on_disk(tmp_path, prefix):
    model = build("MixtralForCausalLM", num_local_experts=3)
    source = folder_of(tmp_path / "in", model, lambda tensors: {prefix + name: tensors[name] for name in tensors})
    assert_identical(Run(source).tensors, read_model(saved(model, tmp_path / "saved")))


def test_names_that_load_are_left_alone(tmp_path):
    model = build("MixtralForCausalLM", num_local_experts=3)
    assert_identical(Run(folder_of(tmp_path / "in", model)).tensors, model.state_dict())


def test_of_two_models_side_by_side_neither_is_chosen(tmp_path):
    def both(tensors):
        return {f"{role}.{name}": item.clone() for role in ("student", "teacher") for name, item in tensors.items()}

    source = folder_of(tmp_path / "in", model := build(LLAMA), both)
    with refused("incomplete_checkpoint", "student.", "`keep`"):
        Run(source)
    assert_identical(Run(source, {"op": "keep", "match": "^student"}).tensors, model.state_dict())


@pytest.mark.parametrize("stated", [None, ["BertForMaskedLM"], ["FSDPBertForMaskedLM"]])
@pytest.mark.parametrize("class_name", ["BertForSequenceClassification", "BertForTokenClassification", "BertModel"])
def test_the_class_is_the_one_that_the_tensors_fit(tmp_path, class_name, stated):
    model = build(class_name, ENCODER, num_labels=3)
    two_labels = {"id2label": {"0": "a", "1": "b"}, "label2id": {"a": 0, "b": 1}}
    run = Run(folder_of(tmp_path / "in", model, architectures=stated, **two_labels))
    assert run.config["architectures"] == [run.manifest.check.model_class] == [class_name]
    assert_same_logits(reloaded(type(model), run.folder), model)


def test_a_grown_vocabulary_updates_the_config_unless_the_recipe_set_it(tmp_path):
    source = folder_of(tmp_path / "in", build(LLAMA, vocab_size=53), vocab_size=50)
    assert Run(source).config["vocab_size"] == 53
    with refused("shape_mismatch", "embed_tokens"):
        Run(source, {"op": "set_config", "values": {"vocab_size": 64}})


def test_a_head_that_differs_is_kept_and_the_config_follows(tmp_path):
    model = build(LLAMA)
    run = Run(folder_of(tmp_path / "in", model, tie_word_embeddings=True))
    assert run.config["tie_word_embeddings"] is False
    assert_identical(run.tensors, model.state_dict())


@pytest.mark.parametrize(
    "step",
    [
        {"op": "drop", "match": "lm_head"},
        {"op": "keep", "match": "layers"},
        {"op": "rename", "match": "lm_head", "to": "output"},
        {"op": "fuse", "parts": GATE_UP, "into": "gate_up_proj"},
        {"op": "split", "fused": "up_proj", "parts": ["a", "b"]},
        {"op": "split_frozen", "tensors": ["lm_head.weight"], "at": 7},
    ],
    ids=lambda step: step["op"],
)
def test_a_step_excuses_what_it_touches_and_no_more(tmp_path, step):
    model = build(LLAMA)
    assert Run(folder_of(tmp_path / "whole", model), step).manifest.check.excused
    with refused("incomplete_checkpoint", "layers.0.self_attn.o_proj"):
        Run(folder_of(tmp_path / "holed", model, without("layers.0.self_attn.o_proj")), step)


@pytest.mark.parametrize(
    ("built", "stated", "words"),
    [({}, {"num_hidden_layers": 1}, "layers.1"), ({"attention_bias": True}, {"attention_bias": False}, "proj.bias")],
)
def test_renaming_into_the_model_excuses_nothing_that_the_config_leaves_out(tmp_path, built, stated, words):
    def foreign(tensors):
        return {name.replace(".layers.", ".blocks."): item for name, item in tensors.items()}

    source = folder_of(tmp_path / "in", build(LLAMA, **built), foreign, **stated)
    with refused("ambiguous_input", words):
        Run(source, {"op": "rename", "match": "blocks", "to": "layers"}, {"op": "drop", "match": "lm_head"})


def test_a_layout_of_ones_own_may_take_several_steps(tmp_path):
    steps = {"op": "fuse", "parts": GATE_UP, "into": "gate_up_proj"}, {"op": "rename", "match": "gate_up", "to": "in"}
    assert "model.layers.1.mlp.in_proj.weight" in Run(folder_of(tmp_path / "in", build(LLAMA)), *steps).tensors


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (None, "no config"),
        ({"model_type": "homemade"}, "no model type homemade"),
        ({"model_type": "own", "auto_map": {"AutoModel": "org/repo--own.Model"}}, "custom code"),
        ({"model_type": "llama", **DECODER, "quantization_config": {"quant_method": "awq"}}, "quantized"),
    ],
)
def test_what_cannot_be_checked_says_why(tmp_path, config, reason):
    run = Run(save_model(tmp_path / "in", {"_orig_mod.fc.weight": torch.ones(2)}, config))
    assert run.manifest.check.model_class is None
    assert reason in run.manifest.check.reason
    assert list(run.tensors) == ["fc.weight" if config else "_orig_mod.fc.weight"]


def test_a_diffusers_component_gets_the_name_that_diffusers_looks_for(tmp_path):
    tensors = {"a.weight": torch.ones(100), "b.weight": torch.ones(100)}
    source = save_model(tmp_path / "in", tensors, {"_class_name": "UNet2DModel", "_diffusers_version": "0.43.0"})
    whole, sharded = Run(source), Run(source, output={"max_shard_size": 500})
    assert (whole.folder / "diffusion_pytorch_model.safetensors").exists()
    assert (sharded.folder / "diffusion_pytorch_model.safetensors.index.json").exists()
    for run in (whole, sharded):
        assert_identical(Run(run.folder).tensors, tensors)


def test_a_rope_factor_needs_a_type_that_uses_it(tmp_path):
    source, factor = saved(build(LLAMA), tmp_path / "in"), {"rope_parameters.factor": 4.0}
    with refused("invalid_recipe", "rope_parameters.factor", "rope_type"):
        Run(source, {"op": "set_config", "values": factor})
    run = Run(source, {"op": "set_config", "values": factor | {"rope_parameters.rope_type": "linear"}})
    plain, scaled = (hf.AutoModel.from_pretrained(folder).rotary_emb.inv_freq for folder in (source, run.folder))
    torch.testing.assert_close(4 * scaled, plain)


def test_a_t5_whose_own_head_is_gone_is_not_taken_for_a_tied_one(tmp_path):
    model = build("T5ForConditionalGeneration", {"vocab_size": 50, "d_model": 16, "d_ff": 8, "num_layers": 1})
    with refused("incomplete_checkpoint", "lm_head.weight"):
        Run(folder_of(tmp_path / "in", model, without("lm_head"), tie_word_embeddings=False))


def test_a_pooler_neither_changes_the_class_nor_is_missed(tmp_path):
    tagger, encoder = build("BertForTokenClassification", ENCODER), build("BertModel", ENCODER)
    pooler = {f"bert.{name}": item for name, item in encoder.state_dict().items() if "pooler" in name}
    run = Run(folder_of(tmp_path / "tagger", tagger, lambda tensors: tensors | pooler))
    assert run.config["architectures"] == ["BertForTokenClassification"]
    assert Run(folder_of(tmp_path / "encoder", encoder, without("pooler"))).manifest.check.model_class == "BertModel"


@pytest.mark.parametrize("config", [{"auto_map": {"AutoModel": "own.Model"}}, {"architectures": ["FSDP" + LLAMA]}])
def test_a_known_model_is_checked_though_its_config_names_other_code(tmp_path, config):
    def with_value_head(tensors):
        return without("layers.1.")(tensors) | {"v_head.weight": torch.ones(1, 16)}

    with refused("incomplete_checkpoint", "layers.1"):
        Run(folder_of(tmp_path / "holed", build(LLAMA), with_value_head, **config))
    assert (
        Run(folder_of(tmp_path / "grown", build(LLAMA, vocab_size=53), vocab_size=50, **config)).config["vocab_size"]
        == 53
    )


def test_only_as_many_layers_as_predict_ahead_are_spare(tmp_path):
    model = build(LLAMA, num_hidden_layers=3)
    assert Run(
        folder_of(tmp_path / "one", model, num_hidden_layers=2, num_nextn_predict_layers=1)
    ).manifest.check.unused
    with refused("ambiguous_input", "layers.2"):
        Run(folder_of(tmp_path / "two", model, num_hidden_layers=1, num_nextn_predict_layers=1))


def test_a_rename_that_leaves_a_wrapper_excuses_nothing(tmp_path):
    model = build(LLAMA)
    source = folder_of(
        tmp_path / "in", model, lambda tensors: {f"module._orig_mod.{key}": tensors[key] for key in tensors}
    )
    assert_identical(Run(source, {"op": "rename", "match": r"^module\.", "to": ""}).tensors, model.state_dict())


def test_a_head_that_differs_only_in_its_last_row_is_no_tie(tmp_path):
    def with_new_token(tensors):
        head = tensors["lm_head.weight"].clone()
        head[-1] += 1
        return tensors | {"lm_head.weight": head}

    source = folder_of(tmp_path / "in", build(LLAMA, vocab_size=999, tie_word_embeddings=True), with_new_token)
    assert Run(source).config["tie_word_embeddings"] is False


def test_the_config_does_not_shrink_below_its_tokenizer(tmp_path):
    source = folder_of(tmp_path / "in", build(LLAMA), vocab_size=52)
    (source / "added_tokens.json").write_text('{"<tool>": 51}')
    with refused("shape_mismatch", "embed_tokens"):
        Run(source)


LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    "stated",
    [
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 5e5}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "rope_theta": 5e5},
        {"rope_scaling": None, "rope_theta": 5e5},
    ],
)
@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ({"rope_parameters.rope_type": "linear", "rope_parameters.factor": 4.0}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_scaling": LINEAR}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_theta": 1e6}, {"rope_theta": 1e6}),
    ],
)
def test_rope_settings_take_effect_in_either_spelling(tmp_path, stated, values, wanted):
    source = save_model(tmp_path / "in", build(LLAMA).state_dict(), {"model_type": "llama", **DECODER, **stated})
    run = Run(source, {"op": "set_config", "values": values})
    assert hf.AutoConfig.from_pretrained(run.folder).rope_parameters.items() >= wanted.items()


def test_files_that_loading_needs_come_along_and_the_sources_file_name_does_not(tmp_path):
    source = folder_of(tmp_path / "in", build(LLAMA), transformers_weights="weights.safetensors")
    torch.save({"Chelsie": {"cond": torch.ones(2)}}, source / "spk_dict.pt")
    run = Run(source, output={"max_shard_size": 5000})
    assert (run.folder / "spk_dict.pt").read_bytes() == (source / "spk_dict.pt").read_bytes()
    reloaded(hf.LlamaForCausalLM, run.folder)


@pytest.mark.parametrize(
    ("config", "error", "words"),
    [({"num_hidden_layers": 1}, "ambiguous_input", "layers.1"), ({"intermediate_size": 8}, "shape_mismatch", "mlp")],
)
@pytest.mark.parametrize("old", ["net.model.layers.", "blocks."])
def test_a_rename_into_the_models_names_does_not_excuse_a_wrong_config(tmp_path, old, config, error, words):
    def respelled(tensors):
        return {name.replace("model.layers.", old): item for name, item in tensors.items()}

    source = folder_of(tmp_path / "in", build(LLAMA), respelled, **config)
    with refused(error, words):
        Run(source, {"op": "rename", "match": f"^{old}", "to": "model.layers."})


def test_a_tensor_that_was_dropped_and_is_back_must_fit(tmp_path):
    donor = save_model(tmp_path / "donor", {"model.norm.weight": torch.ones(8)})
    steps = {"op": "drop", "match": r"model\.norm"}, {"op": "graft", "donor": donor, "add": True}
    with refused("shape_mismatch", "model.norm.weight"):
        Run(folder_of(tmp_path / "in", build(LLAMA)), *steps)


def test_a_step_that_leaves_some_experts_out_excuses_their_shape(tmp_path):
    source = saved(build("MixtralForCausalLM", num_local_experts=3), tmp_path / "in")
    assert Run(source, {"op": "drop", "match": r"experts\.2\."}).manifest.check.excused

"""The rename table against the installed transformers, and matching through it."""

import pytest
import torch
import transformers as hf
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from ckptforge_workers import load
from ckptforge_workers.naming import Spelling, match_names, respell, unwrap
from ckptforge_workers.naming.experts import expert_names
from ckptforge_workers.naming.families import FAMILIES
from ckptforge_workers.naming.other_families import NOT_IN_THE_TABLE
from ckptforge_workers.tensors import constant
from tests.lora.models import causal, llava
from tests.support.checks import assert_identical, read_model, refused, save_model

UNCHANGED = ["llama", "mistral", "qwen3", "gemma2", "phi3", "gpt2", "bert", "t5", "gpt_oss", "idefics3", "qwen3_vl"]
AUTO_CLASSES = [hf.AutoModelForImageTextToText, hf.AutoModelForSeq2SeqLM, hf.AutoModelForCausalLM, hf.AutoModel]
NO_USABLE_DEFAULT = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "emu3": {"vocabulary_map": {}},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_moe": {"head_dim": 128},
}
COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def shrink(config):
    """Few experts and layers. Widths cost nothing on the meta device."""
    for name in filter(lambda name: type(getattr(config, name, None)) is int, COUNTS):
        setattr(config, name, min(getattr(config, name), 4))
    if type(vars(config).get("num_hidden_layers")) is int:
        config.num_hidden_layers = min(config.num_hidden_layers, 4)
    for name in config.sub_configs:
        if inner := getattr(config, name, None):
            shrink(inner)
    return config


def skeleton(model_type):
    config = shrink(hf.AutoConfig.for_model(model_type, **NO_USABLE_DEFAULT.get(model_type, {})))
    auto = next(auto for auto in AUTO_CLASSES if type(config) in auto._model_mapping)
    with torch.device("meta"):
        return auto.from_config(config)


@pytest.mark.parametrize("model_type", [*FAMILIES, *UNCHANGED])
def test_the_table_agrees_with_transformers(model_type):
    model = skeleton(model_type)
    config, memory = model.config.to_dict(), model.state_dict()
    disk = revert_weight_conversion(model, memory)
    spelling, got = Spelling(config), set()
    for name, tensor in memory.items():
        experts = range(len(tensor) if spelling.experts and tensor.ndim == 3 else 0)
        saved = spelling.on_disk(name)
        got.update([part for expert in experts for part in expert_names(saved, spelling.experts, expert)] or [saved])
    assert got == disk.keys()
    assert (got == memory.keys()) is (model_type in UNCHANGED)
    assert [name for name in disk if spelling.on_disk(name) != name] == []
    assert sorted(name for names in match_names(memory, disk, config).values() for name in names) == sorted(disk)


def renamed_by_transformers():
    """Adding or removing a prefix is left out: it is undone only in a model that was loaded that way."""
    classes = {}
    for table in (MODEL_MAPPING_NAMES, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES):
        for model_type, name in table.items():
            classes.setdefault(model_type, [model_type]).append(str(name))
    return {
        model_type
        for model_type, keys in classes.items()
        for key in keys
        if any(not isinstance(change, PrefixChange) for change in get_checkpoint_conversion_mapping(key) or ())
    }


def test_every_type_that_transformers_renames_is_in_the_table_or_warned_of(tmp_path):
    assert renamed_by_transformers() - FAMILIES.keys() == NOT_IN_THE_TABLE
    source = save_model(tmp_path, {"fc.weight": torch.ones(1)}, {"model_type": "beit"})
    with pytest.warns(UserWarning, match="beit"):
        load(source, [{"op": "standard_names"}])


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


def test_a_first_segment_is_added_or_removed():
    assert match_names(["transformer.h.0.weight"], ["h.0.weight"], {}) == {"transformer.h.0.weight": ("h.0.weight",)}
    assert match_names(["h.0.weight"], ["transformer.h.0.weight"], {}) == {"h.0.weight": ("transformer.h.0.weight",)}


def test_towers_are_never_guessed():
    assert match_names(["text.fc.weight"], ["vision.fc.weight"], {}) == {}
    with refused("ambiguous_input", "text.fc.weight", "vision.fc.weight"):
        match_names(["fc.weight"], ["text.fc.weight", "vision.fc.weight"], {})


def test_an_older_vision_tower_is_found():
    old, new = "vision_tower.vision_model.post_layernorm.bias", "model.vision_tower.post_layernorm.bias"
    assert match_names([new], [old], {"model_type": "llava"}) == {new: (old,)}


def test_respell_splits_and_fuses_experts(tmp_path):
    model = causal("mixtral", num_local_experts=3)
    model.save_pretrained(tmp_path)
    forms = model.state_dict(), read_model(tmp_path)
    for given, base in (forms, forms[::-1]):
        lazy = [{name: constant(tensor) for name, tensor in form.items()} for form in (given, base)]
        tensors, unmatched = respell(*lazy, model.config.to_dict())
        assert_identical({name: tensor.load() for name, tensor in tensors.items()}, base)
        assert unmatched == []

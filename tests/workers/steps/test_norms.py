import pytest
import torch

from ckptforge_workers import load
from tests.support.checks import read_model, refused, save_model
from tests.workers.steps.kit import Run, assert_same_logits, build, pickled, reloaded, saved

FOLD = {"op": "fold_norm"}
UP = "model.layers.0.mlp.up_proj.weight"
NORM = "model.layers.0.post_attention_layernorm.weight"


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "Gemma", "Gemma2", "Gemma3"])
@pytest.mark.parametrize(("tied", "save"), [(False, saved), (True, saved), (True, pickled)])
def test_logits_are_unchanged_and_the_norms_are_neutral(tmp_path, family, tied, save):
    model = build(f"{family}ForCausalLM", tie_word_embeddings=tied)
    run = Run(save(model, tmp_path / "in"), FOLD)
    assert_same_logits(reloaded(type(model), run.folder), model)
    assert run.config["tie_word_embeddings"] is False
    assert torch.equal(run.tensors["model.embed_tokens.weight"], model.model.embed_tokens.weight)
    mlp_norm = "pre_feedforward" if family in ("Gemma2", "Gemma3") else "post_attention"
    for norm in ("norm", "layers.1.input_layernorm", f"layers.1.{mlp_norm}_layernorm"):
        assert run.tensors[f"model.{norm}.weight"].eq(0 if family.startswith("Gemma") else 1).all()


@pytest.mark.parametrize("class_name", ["LlamaModel", "LlamaForSequenceClassification"])
def test_the_last_norm_stays_where_no_head_can_take_it(tmp_path, class_name):
    model = build(class_name, tie_word_embeddings=True)
    run = Run(saved(model, tmp_path / "in"), FOLD)
    assert_same_logits(reloaded(type(model), run.folder), model)
    assert "norm was not folded" in run.warnings


def test_a_chain_rounds_once(tmp_path):
    first, second = (saved(build("LlamaForCausalLM", seed=n).bfloat16(), tmp_path / str(n)) for n in range(2))
    mean = {name: (read_model(first)[name].float() + read_model(second)[name].float()) / 2 for name in (UP, NORM)}
    folded = load(first, [{"op": "average", "others": [second]}, FOLD])
    assert torch.equal(folded[UP], (mean[UP] * mean[NORM]).bfloat16())


def test_an_earlier_cast_still_wins(tmp_path):
    source = saved(build("LlamaForCausalLM"), tmp_path)
    folded = load(source, [{"op": "cast", "dtype": "float32", "match": "norm"}, FOLD], dtype="bfloat16")
    assert (folded[NORM].dtype, folded[UP].dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "model_type", "code", "words"),
    [
        ({}, "bert", "unsupported_feature", "bert"),
        ({}, None, "unsupported_feature", "model_type"),
        ({UP: None}, "llama", "incomplete_checkpoint", UP),
        ({UP: torch.ones(24, 16, dtype=torch.int8)}, "llama", "unsupported_feature", "quantized"),
        ({UP: torch.ones(24, 8)}, "llama", "shape_mismatch", UP),
        ({UP.replace("weight", "lora_A.weight"): torch.ones(2, 16)}, "llama", "unsupported_feature", "lora_A"),
        ({NORM: torch.full((16,), torch.nan)}, "llama", "non_finite", NORM),
    ],
)
def test_refusals(tmp_path, change, model_type, code, words):
    tensors = {**build("LlamaForCausalLM").state_dict(), **change}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with refused(code, words):
        load(save_model(tmp_path, tensors, {"model_type": model_type}), [FOLD])


@pytest.mark.parametrize("match", [None, "up_proj", "input_layernorm"])
def test_another_models_tensors_do_not_go_with_folded_ones(tmp_path, match):
    first, second = (saved(build("LlamaForCausalLM", seed=n), tmp_path / str(n)) for n in range(2))
    step = {"op": "graft", "donor": second, "match": match} if match else {"op": "average", "others": [second]}
    with refused("invalid_recipe", "fold_norm after"):
        load(first, [FOLD, {"op": "cast", "dtype": "bfloat16"}, step])

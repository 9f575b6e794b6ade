import pytest
import torch

from ckptforge_workers import plan
from tests.support.checks import read_model, refused, save_model
from tests.workers.steps.lora.models import EXPERTS, Run, causal, edit_json, llama

LAYER = "base_model.model.model.layers.1.self_attn.v_proj"
A, B = f"{LAYER}.lora_A.weight", f"{LAYER}.lora_B.weight"


def put(name, *shape, value=0.0, dtype=torch.float32):
    return lambda tensors: tensors.update({name: torch.full(shape, value, dtype=dtype)})


def moved_to_layer_two(tensors):
    tensors.update({name.replace("layers.1", "layers.2"): tensors.pop(name) for name in (A, B)})


DAMAGE = {
    "no tensors": (dict.clear, "incomplete_checkpoint", "adapter_model.safetensors"),
    "A without B": (lambda tensors: tensors.pop(B), "incomplete_checkpoint", "lora_B"),
    "ungathered": (put(A, 0), "incomplete_checkpoint", "ZeRO-3"),
    "NaN": (put(B, 16, 4, value=torch.nan), "corrupt_checkpoint", "layers.1.self_attn.v_proj"),
    "infinity in a module": (
        put("base_model.model.model.norm.weight", 32, value=torch.inf),
        "corrupt_checkpoint",
        "norm",
    ),
    "another width": (put(A, 4, 48), "shape_mismatch", "v_proj.weight is [16, 32]"),
    "two ranks": (put(A, 5, 32), "shape_mismatch", "v_proj"),
    "flat": (put(A, 128), "shape_mismatch", "v_proj"),
    "integers": (put(A, 4, 32, dtype=torch.int8), "unsupported_feature", "int8"),
    "another depth": (moved_to_layer_two, "tensor_not_found", "layers.2.self_attn.v_proj"),
    "a stray tensor": (put("base_model.model.v_head.weight", 2), "tensor_not_found", "v_head.weight"),
    "a module of another width": (put("base_model.model.model.norm.weight", 48), "shape_mismatch", "norm.weight"),
    "AdaLoRA's third factor": (put(f"{LAYER}.lora_E", 4, 1), "unsupported_feature", "lora_E"),
    "a bias with no place": (put(f"{LAYER}.lora_B.bias", 16), "tensor_not_found", "v_proj.bias"),
    "a short magnitude": (put(f"{LAYER}.lora_magnitude_vector", 3), "shape_mismatch", "magnitude"),
    "rows with no indices": (
        put("base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta", 2, 32),
        "ambiguous_input",
        "trainable_token_indices",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_adapter_is_refused_by_a_dry_run(run, damage):
    change, code, words = DAMAGE[damage]
    run.edit_tensors(change)
    with refused(code, words):
        plan({"source": run.base, "steps": [run.step()]})


@pytest.mark.parametrize(
    ("values", "code", "words"),
    [
        ({"peft_type": "ADALORA"}, "unsupported_feature", "ADALORA"),
        ({"alora_invocation_tokens": [7]}, "unsupported_feature", "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "unsupported_feature", "layer_replication"),
        ({"arrow_config": {"top_k": 3}}, "unsupported_feature", "arrow_config"),
        ({"kasa_config": {}}, "unsupported_feature", "kasa_config"),
        ({"use_qalora": True}, "unsupported_feature", "use_qalora"),
        ({"use_bdlora": {"nblocks": 2}}, "unsupported_feature", "use_bdlora"),
        *(
            ({"init_lora_weights": start}, "unsupported_feature", start)
            for start in ("pissa_niter_4", "loftq", "corda", "astra", "lora_ga", "unheard_of")
        ),
        ({"use_dora": True}, "incomplete_checkpoint", "lora_magnitude_vector"),
        ({"lora_alpha": None}, "ambiguous_input", "alpha"),
        ({"lora_alpha": "high"}, "corrupt_checkpoint", "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, "invalid_recipe", "regular expression"),
    ],
)
def test_config(run, values, code, words):
    run.edit_config(**values)
    with refused(code, words):
        run.convert()
    assert not run.output.exists()


def test_quantized_base(run):
    packed = read_model(run.base) | {"model.layers.0.self_attn.q_proj.weight": torch.zeros(512, 1, dtype=torch.uint8)}
    with refused("unsupported_feature", "quantized", "`dequantize`"):
        run.convert(source=save_model(run.folder / "packed", packed))
    edit_json(run.base / "config.json", quantization_config={"quant_method": "gptq"})
    with refused("unsupported_feature", "quantization_config", "`dequantize`"):
        run.convert()


def test_token_beyond_the_vocabulary(tmp_path):
    run = Run.of(tmp_path, llama(), vocab=100, trainable_token_indices=[98], saving={"save_embedding_layers": False})
    with refused("shape_mismatch", "98", "resize_vocab"):
        run.convert()


def test_half_of_an_experts_adapter(tmp_path):
    run = Run.of(tmp_path, causal("mixtral", num_local_experts=3), [], target_parameters=EXPERTS)
    run.edit_tensors(lambda tensors: [tensors.pop(name) for name in list(tensors) if "base_layer" in name])
    with refused("incomplete_checkpoint", "gate_up_proj"):
        run.convert()


def test_a_model_is_not_an_adapter(run):
    with refused("unsupported_format", "no factors"):
        run.convert(run.step(adapter=run.base))


def test_a_source_without_factors(run):
    with refused("tensor_not_found", "`adapter`"):
        run.convert({"op": "merge_lora"})
    assert "Skipped" in run.convert({"op": "merge_lora", "optional": True}).warnings[0]


def test_factors_without_their_weights(run):
    with refused("tensor_not_found", "`base`"):
        run.convert({"op": "merge_lora"}, source=run.adapter)


def test_pissa_with_weights_that_may_or_may_not_be_the_residual(tmp_path):
    run = Run.of(tmp_path, llama(), init_lora_weights="pissa")
    with refused("ambiguous_input", "pissa"):
        run.convert({"op": "merge_lora"}, source={"uri": run.save_state_dict(), "base": run.base})


def test_a_saved_adapter_as_the_source_cannot_replace_half_of_a_tie(tmp_path):
    run = Run.of(tmp_path, llama(tie_word_embeddings=True), modules_to_save=["embed_tokens"])
    with refused("ambiguous_input", "embed_tokens", "`adapter`"):
        run.convert({"op": "merge_lora"}, source={"uri": run.adapter, "base": run.base})

"""Factors whose shapes do not say how they are laid out."""

from tests.support.checks import refused
from tests.workers.steps.lora.models import EXPERTS, Run, causal


def test_unsloths_order_of_the_experts_columns(tmp_path):
    def pack_in_runs(tensors):
        for name in [name for name in tensors if "lora_B" in name]:
            tensors[name] = tensors[name].unflatten(1, (-1, 3)).transpose(1, 2).flatten(1)

    run = Run.of(tmp_path, causal("mixtral", num_local_experts=3), [], target_parameters=EXPERTS)
    run.edit_config(auto_mapping={"unsloth_fixed": True})
    with refused("ambiguous_input", "Unsloth", "expert_order"):
        run.convert()
    run.edit_config(lora_B_layout="rank_major")
    assert run.convert().warnings == []
    run.edit_tensors(pack_in_runs)
    each = {name: {"lora_B_layout": "grouped_by_expert"} for name in ("gate_up_proj", "down_proj")}
    run.edit_config(unsloth_fused_expert_lora={"parameters": each})
    assert run.check().warnings == []
    run.edit_config(unsloth_fused_expert_lora=None, lora_B_layout="shuffled")
    with refused("unsupported_feature", "lora_B_layout"):
        run.convert()


def test_a_stray_fan_in_fan_out_does_not_transpose_linear_layers(run):
    run.edit_config(fan_in_fan_out=True)
    run.check()

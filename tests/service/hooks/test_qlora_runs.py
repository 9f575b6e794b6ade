"""A QLoRA run publishes its adapter merged into the quantized values that it was trained against."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ckptforge_workers import convert
from tests.service.hooks.kit import llama, saved_base
from tests.service.hooks.loops import LOOPS
from tests.support.checks import read_model
from tests.workers.quantization.kit import bnb_weights, four_bit, loaded, quantize

LORA = {"r": 2, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}


def train(loop, service, folder, base, **options):
    live = get_peft_model(base, LoraConfig(**LORA)).train()  # Lightning leaves the mode as it finds it
    LOOPS[loop](folder, 1, None, None, {"client": service.url, "output": folder / "out", "wait": True, **options}, live)
    return live


@pytest.mark.parametrize(("loop", "stored"), [("trainer", "plain"), ("trainer", "quantized"), ("lightning", "plain")])
def test_the_base_is_the_one_that_was_trained_against(service, folder, loop, stored):
    plain = saved_base(folder / "base", llama())
    if stored == "quantized":
        convert({"source": plain, "steps": [quantize("nf4")], "output": folder / "4-bit"})
        base = loaded(folder / "4-bit")
    else:  # with its own list of plain layers, transformers quantizes the head too
        base = loaded(plain, quantization_config=four_bit("fp4", llm_int8_skip_modules=["k_proj"]))
    want = read_model(plain) | bnb_weights(base)
    for name, layer in train(loop, service, folder, base).get_base_model().named_modules():
        if hasattr(layer, "lora_A"):
            want[f"{name}.weight"] += layer.get_delta_weight("default").detach()
    torch.testing.assert_close(read_model(folder / "out"), want, rtol=1e-5, atol=1e-6)
    assert "quantization_config" not in json.loads((folder / "out/config.json").read_text())


def test_a_base_that_the_loader_dequantized(service, folder):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": None}
    model = llama()
    model.config.quantization_config = settings
    layer = model.model.layers[0].self_attn.q_proj
    weight = layer.weight.data.mul(64).to(torch.float8_e4m3fn)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    layer.register_buffer("weight_scale_inv", torch.full((1, 1), 1 / 64))
    live = train("function", service, folder, loaded(saved_base(folder / "base", model)))
    torch.testing.assert_close(read_model(folder / "out"), live.merge_and_unload().state_dict())

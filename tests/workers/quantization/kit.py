"""Tiny models whose rows and columns differ in size, so that a scale from the wrong place shows."""

import json
import shutil

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.checks import read_model, save_model
from tests.support.servers import ROOT
from tests.workers.steps.kit import IDS, Run, build

FIXTURES = ROOT / "tests/fixtures/quantized"
DEQUANTIZE = {"op": "dequantize"}
UP = "model.layers.0.mlp.up_proj"
SMALL = {"hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 1}
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
GPT2 = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 50, "n_positions": 16}


def quantize(scheme, **more):
    return {"op": "quantize", "scheme": scheme, **more}


def llama(sizes=SMALL, **more):
    return build("LlamaForCausalLM", **sizes, **more).bfloat16()


def four_bit(kind="nf4", double=False, **more):
    settings = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": double}
    return BitsAndBytesConfig(load_in_4bit=True, **settings, **more)


def loaded(folder, kind=AutoModelForCausalLM, **options):
    model, report = kind.from_pretrained(folder, device_map="cpu", output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_loads_as_it_dequantizes(run, kind=AutoModelForCausalLM):
    assert run.manifest.check.model_class
    model, plain = loaded(run.folder, kind), Run(run.folder, DEQUANTIZE)
    with torch.no_grad():  # in training, since bitsandbytes repacks its weights for inference on some CPUs
        got, want = model.train()(IDS).logits.float(), loaded(plain.folder, kind).train()(IDS).logits.float()
    assert got.dist(want) < 0.15 * want.norm()  # FP8 rounds the activations too
    return plain.tensors


def bnb_weights(model):
    """What bitsandbytes makes of each layer that it quantized, in float32."""
    import bitsandbytes as bnb

    weights = {}
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            state = layer.weight.quant_state
            shape, dtype = state.shape, state.dtype
            # As one long row: one of its kernels is wrong where a block runs on into the next row.
            state.shape, state.dtype = torch.Size([1, shape.numel()]), torch.float32
            weight = bnb.functional.dequantize_4bit(layer.weight.data, state).reshape(shape)
            state.shape, state.dtype = shape, dtype
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            weight = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        else:
            continue
        weights[f"{name}.weight"] = weight.T if layer.source_cls.__name__ == "Conv1D" else weight
    return weights


def changed(source, folder, tensors=None, **settings):
    """A copy with other tensors, of which None removes one, and other values in its quantization_config."""
    shutil.copytree(source, folder)
    config = json.loads((source / "config.json").read_text())
    if settings:
        config["quantization_config"] = config.get("quantization_config", {}) | settings
    stored = {name: item for name, item in (read_model(source) | (tensors or {})).items() if item is not None}
    return save_model(folder, stored, config)

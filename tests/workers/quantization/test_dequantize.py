"""`dequantize` gives what the library that wrote the weights makes of them."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig

from ckptforge_workers import plan
from ckptforge_workers.tensors import transposing
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.quantization.kit import DEQUANTIZE, GPT2, UP, bnb_weights, changed, four_bit, loaded
from tests.workers.steps.kit import Run, build, saved

FP8 = torch.float8_e4m3fn
IN_FLOAT32 = DEQUANTIZE | {"dtype": "float32"}
BITSANDBYTES = {
    "nf4": four_bit(),
    "fp4": four_bit("fp4"),
    "double": four_bit(double=True),
    "storage": four_bit(double=True, bnb_4bit_quant_storage=torch.bfloat16),
    "int8": BitsAndBytesConfig(load_in_8bit=True),
}


def layers_alone(tmp_path, tensors, settings):
    """Of a model type that nothing describes."""
    source = save_model(tmp_path / "in", tensors, {"model_type": "own", "quantization_config": settings})
    return Run(source, IN_FLOAT32, memory_budget="64KiB").tensors


@pytest.mark.parametrize("name", ["gptq", "awq", "mxfp4"])
def test_other_tools_files(stored, name, monkeypatch):
    monkeypatch.setattr(transposing, "_BAND_BYTES", 700)
    monkeypatch.setattr(transposing, "_KEPT_BYTES", 0)
    run = Run(stored / name / "input", DEQUANTIZE, memory_budget="32KiB")
    assert_identical(run.tensors, load_file(stored / name / "expected.safetensors"))
    assert {path.name for path in run.folder.iterdir()} == {"config.json", "model.safetensors", "ckptforge.json"}
    assert "quantization_config" not in run.config
    planned = plan({"source": stored / name / "input", "steps": [DEQUANTIZE]})
    done = Run(stored / name / "input", DEQUANTIZE).manifest
    assert planned.stats.bytes_read == pytest.approx(done.stats.bytes_read, rel=0.05)
    assert Run(stored / name / "input").manifest.check.model_class == run.manifest.check.model_class is not None


def test_modelopt_loses_its_activation_and_cache_scales(stored, tmp_path):
    cache = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(2.0)}
    source = changed(stored / "modelopt/input", tmp_path / "in", cache)
    run, parts = Run(source, IN_FLOAT32), read_model(source)
    assert torch.equal(run.tensors[f"{UP}.weight"], parts[f"{UP}.weight"].float() * parts[f"{UP}.weight_scale"])
    assert all(name.endswith(".weight") for name in run.tensors)
    assert not (run.folder / "hf_quant_config.json").exists()


@pytest.mark.parametrize("variant", BITSANDBYTES)
def test_bitsandbytes_as_stored_and_as_loaded(small, tmp_path, variant):
    settings = BITSANDBYTES[variant]
    model = loaded(small, quantization_config=settings)
    want = {name: tensor.float() for name, tensor in read_model(small).items()} | bnb_weights(model)
    torch.testing.assert_close(Run(saved(model, tmp_path / "in"), IN_FLOAT32).tensors, want, rtol=1e-6, atol=0)

    scheme = "int8" if settings.load_in_8bit else settings.bnb_4bit_quant_type
    how = {"scheme": scheme, "double_quant": settings.bnb_4bit_use_double_quant, "match": "_proj"}
    got = Run(small, IN_FLOAT32 | {"loaded_as": how}).tensors
    # A value halfway between two codes may go either way, as it does between that library's own kernels.
    assert max(got[name].dist(want[name]) / want[name].norm() for name in want) < 0.005


def test_gpt2s_layers_are_turned_back(tmp_path):
    plain = saved(build("GPT2LMHeadModel", GPT2), tmp_path / "plain")
    model = loaded(plain, quantization_config=four_bit())
    want = read_model(plain) | bnb_weights(model)
    torch.testing.assert_close(Run(saved(model, tmp_path / "in"), DEQUANTIZE).tensors, want, rtol=1e-6, atol=0)
    as_loaded = DEQUANTIZE | {"loaded_as": {"scheme": "nf4", "match": r"\.c_"}}
    torch.testing.assert_close(Run(plain, as_loaded).tensors, want, rtol=1e-6, atol=0)


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FLOAT4 = {"num_bits": 4, "type": "float"}
COMPRESSED = [
    ("pack-quantized", INT4, (3,)),
    ("pack-quantized", INT4 | {"symmetric": False}, (3,)),
    ("pack-quantized", {"num_bits": 8, "strategy": "channel"}, (1,)),
    ("int-quantized", {"strategy": "channel", "symmetric": False}, (1,)),
    ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [16, 64]}, (2, 2)),
    ("mxfp4-pack-quantized", FLOAT4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}, (3,)),
]


@pytest.mark.parametrize(("layout", "weights", "grid"), COMPRESSED)
def test_compressed_tensors_with_a_second_group_in_the_config(tmp_path, layout, weights, grid):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    torch.manual_seed(0)
    group, grid = {"targets": ["Linear"], "weights": weights, "format": layout}, (21, *grid)[-2:]
    scheme, compressor = QuantizationScheme(**group), BaseCompressor.get_value_from_registry(layout)
    parts = {"weight": torch.randn(21, 96), "weight_scale": 2.0 ** torch.randint(-3, 0, grid)}
    if not scheme.weights.symmetric:
        parts["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
    parts = compressor.compress(parts, scheme)
    other = {"targets": ["re:.*x"], "weights": {"num_bits": 2, "strategy": "group", "group_size": 8}}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"other": other, "own": group}}
    tensors = {f"layer.{part}": value for part, value in parts.items()} | {"attention.v_scale": torch.ones(1)}
    want = compressor.decompress(parts, scheme)["weight"].float()
    torch.testing.assert_close(layers_alone(tmp_path, tensors, settings), {"layer.weight": want}, rtol=0, atol=0)


def test_nvfp4_divides_by_its_global_scale(tmp_path):
    parts = {
        "m.weight_packed": torch.tensor([[0x97] * 8 + [0x21] * 8], dtype=torch.uint8),
        "m.weight_scale": torch.tensor([[2.0, 8.0]]).to(FP8),
        "m.weight_global_scale": torch.tensor([4.0]),
        "m.input_global_scale": torch.tensor([3.0]),
    }
    groups = {"one": {"weights": FLOAT4 | {"strategy": "tensor_group", "group_size": 16}}}
    got = layers_alone(tmp_path, parts, {"quant_method": "compressed-tensors", "config_groups": groups})
    assert {name: item.tolist() for name, item in got.items()} == {"m.weight": [[3, -0.25] * 8 + [1, 2] * 8]}


def test_fused_experts_in_ragged_blocks_under_a_nested_config(tmp_path):
    torch.manual_seed(0)
    codes, scales = torch.randint(127, (3, 20, 24), dtype=torch.uint8).view(FP8), torch.rand(3, 2, 3)
    tensors = {"experts.up_proj": codes, "experts.up_proj_scale_inv": scales, "norm.weight": torch.ones(2)}
    nested = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 10]}}
    run = Run(save_model(tmp_path / "in", tensors, {"dtype": "float16", "text_config": nested}), DEQUANTIZE)
    spread = scales.repeat_interleave(16, 1).repeat_interleave(10, 2)[:, :20, :24]
    want = {"experts.up_proj": (codes.float() * spread).half(), "norm.weight": torch.ones(2).half()}
    assert_identical(run.tensors, want)
    assert run.config == {"dtype": "float16", "text_config": {}}


@pytest.mark.parametrize(("bits", "layout"), [(2, "gptq"), (4, "gptq"), (8, "gptq"), (4, "gptq_v2")])
def test_gptq_with_zero_points_of_zero_and_no_g_idx(tmp_path, bits, layout):
    def words(fields):
        return (fields.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)

    torch.manual_seed(0)
    codes, zeros, scales = torch.randint(2**bits, (16, 48)), torch.randint(3, (2, 16)), torch.rand(2, 16).half()
    stored_zeros = words(zeros) - (words(torch.ones_like(zeros)) if layout == "gptq" else 0)
    parts = {"m.qweight": words(codes).int().T, "m.qzeros": stored_zeros.int(), "m.scales": scales}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "checkpoint_format": layout}
    groups = torch.arange(48) // 32
    want = (codes - zeros[groups].T) * scales[groups].T.float()
    assert_identical(layers_alone(tmp_path, parts, settings), {"m.weight": want})


def test_a_bias_of_zeros_that_the_model_lacks_is_dropped(stored, tmp_path):
    size = read_model(stored / "gptq/input")[f"{UP}.scales"].shape[1]
    zeros, ones = ({f"{UP}.bias": torch.full((size,), value).half()} for value in (0.0, 1.0))
    assert f"{UP}.bias" not in Run(changed(stored / "gptq/input", tmp_path / "zeros", zeros), DEQUANTIZE).tensors
    with refused("ambiguous_input", f"{UP}.bias"):
        Run(changed(stored / "gptq/input", tmp_path / "ones", ones), DEQUANTIZE)


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "code", "words"),
    [
        ("gptq", {}, {"quant_method": "aqlm"}, "unsupported_feature", "aqlm"),
        ("gptq", {}, {"bits": 3}, "unsupported_feature", "3-bit"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "unsupported_feature", "marlin"),
        ("gptq", {}, {"rotation": "hadamard"}, "unsupported_feature", "rotation"),
        ("gptq", {}, {"group_size": "all"}, "corrupt_checkpoint", "group_size"),
        ("gptq", {}, {"group_size": 16}, "corrupt_checkpoint", "scales"),
        ("gptq", {f"{UP}.g_idx": None}, {}, "incomplete_checkpoint", UP),
        ("gptq", {f"{UP}.qweight": None}, {}, "incomplete_checkpoint", UP),
        ("gptq", {f"{UP}.g_idx": torch.full((64,), 9).int()}, {}, "corrupt_checkpoint", "g_idx"),
        ("gptq", {f"{UP}.codebook": torch.ones(2)}, {}, "unsupported_feature", "codebook"),
        ("awq", {}, {"version": "GEMV"}, "unsupported_feature", "gemv"),
        ("awq", {"model.layers.0.mlp.act.scales": torch.ones(96)}, {}, "unsupported_feature", "act.scales"),
        ("modelopt", {}, {"quant_algo": "NVFP4"}, "unsupported_feature", "NVFP4"),
        ("modelopt", {f"{UP}.weight_scale": None}, {}, "incomplete_checkpoint", UP),
        ("modelopt", {f"{UP}.weight": torch.ones(96, 64)}, {}, "unsupported_feature", "not FP8"),
        (
            "modelopt",
            {},
            {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}},
            "unsupported_feature",
            "transform_config",
        ),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_name(stored, tmp_path, name, tensors, settings, code, words):
    with refused(code, words):
        Run(changed(stored / name / "input", tmp_path / "in", tensors, **settings), DEQUANTIZE)


def test_a_plain_source_is_refused(small):
    with refused("tensor_not_found", "not quantized"):
        Run(small, DEQUANTIZE)


def test_the_gate_checks_weights_that_stay_quantized(stored, tmp_path):
    source = stored / "gptq/input"
    with refused("incomplete_checkpoint", UP, "allow: [unloadable]"):
        Run(changed(source, tmp_path / "no-scales", {f"{UP}.scales": None}))
    with refused("incomplete_checkpoint", "model.norm.weight"):
        Run(changed(source, tmp_path / "no-norm", {"model.norm.weight": None}))
    assert "aqlm" in Run(changed(source, tmp_path / "other", quant_method="aqlm")).manifest.check.reason
    shards = Run(source, output={"max_shard_size": 1000}).folder / "model.safetensors.index.json"
    assert len({file for name, file in json.loads(shards.read_text())["weight_map"].items() if UP in name}) == 1

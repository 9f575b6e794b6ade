"""The stored types, held against `llama-quantize` and the gguf package's decoders."""

import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import dequantize
from safetensors.torch import load_file, save_file

from ckptforge.recipe.output import Output
from ckptforge_workers.tensors import dtypes, zeros
from ckptforge_workers.writers.gguf import mixes
from ckptforge_workers.writers.gguf.architectures import ARCHITECTURES, TextModel
from ckptforge_workers.writers.gguf.kernels import KERNELS
from tests.support import llama_cpp
from tests.support.checks import refused
from tests.workers.writers.gguf.kit import keys, stored, tiny, to_gguf, values

K_QUANTS = (Kind.Q4_K, Kind.Q5_K, Kind.Q6_K)


def relative_error(got, want):
    return ((got - want).norm() / want.norm()).item()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    source = tmp_path_factory.mktemp("wide") / "in"
    tiny(source, hidden_size=256, intermediate_size=96)
    return source


def assert_as_llama_quantize(source, name):
    exact, _ = to_gguf(source, name="exact")
    path, manifest = to_gguf(source, quantization=name)
    reference = llama_cpp.quantize(exact, source.with_name("theirs.gguf"), name)
    ours, theirs, weights = stored(path), stored(reference), stored(exact)
    assert {key: item.tensor_type for key, item in ours.items()} == {k: item.tensor_type for k, item in theirs.items()}
    errors = {}
    for key, tensor in ours.items():
        if tensor.tensor_type not in (Kind.F32, Kind.F16):
            errors[key] = relative_error(values(tensor), values(weights[key]))
        if tensor.tensor_type in K_QUANTS:
            assert errors[key] < 1.03 * relative_error(values(theirs[key]), values(weights[key])), key
        else:  # a fused multiply and add may tip a value that lies halfway
            assert (tensor.data != theirs[key].data).mean() < 1e-3, key
    report = manifest.quantization
    assert (report.scheme, report.tensors, report.worst_tensor) == (name, len(errors), max(errors, key=errors.get))
    assert report.worst_relative_error == pytest.approx(max(errors.values()), rel=0.01)
    assert report.mean_relative_error == pytest.approx(sum(errors.values()) / len(errors), rel=0.01)
    assert manifest.model.parameters == sum(tensor.n_elements for tensor in weights.values())
    return path, reference


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_k_m"])
def test_each_mix_is_that_of_llama_quantize(wide, name):
    ours, theirs = assert_as_llama_quantize(wide, name)
    assert keys(ours)["general.file_type"] == keys(theirs)["general.file_type"]


def test_rows_that_fit_no_block_stay_floats(llama):
    ours, _ = assert_as_llama_quantize(llama, "q4_k_m")
    assert {tensor.tensor_type for tensor in stored(ours).values()} == {Kind.F32, Kind.F16, Kind.Q8_0, Kind.Q5_0}


def test_a_70b_model_gets_more_bits_for_its_values():
    fields = {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    model = TextModel("LlamaForCausalLM", ARCHITECTURES["LlamaForCausalLM"], fields)
    names = [f"blk.{layer}.{part}.weight" for layer in (11, 12) for part in ("attn_v", "ffn_down")]
    tensors = dict.fromkeys(names, zeros((1, 256), dtypes.float32))
    entries = mixes.stored(tensors, model, Output(format="gguf", quantization="q4_k_m"))
    assert [entry.kind for entry in entries.values()] == [Kind.Q5_K, Kind.Q4_K, Kind.Q6_K, Kind.Q6_K]


@pytest.mark.parametrize("kind", KERNELS, ids=lambda kind: kind.name)
def test_unusual_blocks_come_back(kind):
    noise = torch.randn(256, generator=torch.Generator().manual_seed(0))
    spike, half_empty = torch.zeros(256).index_fill(0, torch.tensor(9), -3.0), noise * (torch.arange(256) < 100)
    rows = [torch.ones(256), -torch.ones(256), spike, half_empty, noise.abs() + 5, noise - 9, 2e4 * noise, 1e-3 * noise]
    rows = torch.stack([*rows, 0 * noise, 1e-42 * noise])
    fields, restore = KERNELS[kind](rows.view(-1, 256 if kind in K_QUANTS else 32))
    data = torch.cat([field.contiguous().view(torch.uint8) for field in fields], 1)
    decoded = torch.tensor(dequantize(data.view(len(rows), -1).numpy(), kind))
    torch.testing.assert_close(decoded, restore().reshape(rows.shape))
    assert max(map(relative_error, decoded[:-2], rows[:-2])) < 0.1
    assert not decoded[-2:].any()


@pytest.mark.parametrize(("dtype", "kind", "file_type"), [("f16", Kind.F16, 1), ("bf16", Kind.BF16, 32)])
def test_dtype_is_for_matrices(llama, dtype, kind, file_type):
    path, manifest = to_gguf(llama, dtype=dtype)
    assert all(item.tensor_type == (kind if len(item.shape) == 2 else Kind.F32) for item in stored(path).values())
    weight = load_file(llama / "model.safetensors")["lm_head.weight"]
    rounded = weight.half() if dtype == "f16" else weight.bfloat16()
    assert torch.equal(values(stored(path)["output.weight"]).float(), rounded.float())
    assert (keys(path)["general.file_type"], manifest.quantization) == (file_type, None)


def test_bytes_do_not_depend_on_the_memory_budget(wide):
    small, large = (to_gguf(wide, quantization="q4_k_m", memory_budget=size)[1] for size in ("1MiB", "1GiB"))
    assert (small.files, small.quantization) == (large.files, large.quantization)


@pytest.mark.parametrize(
    ("value", "output", "named"),
    [
        (torch.nan, {"dtype": "bf16"}, "NaN"),
        (torch.nan, {"quantization": "q8_0"}, "NaN"),
        (7e4, {"dtype": "f16"}, "float16 cannot"),
        (1e7, {"quantization": "q8_0"}, "scales of Q8_0"),
        (1e7, {"quantization": "q4_0"}, "scales of Q4_0"),
        (-1e7, {"quantization": "q4_k_m"}, "scales of Q4_K"),
        (3e38, {"quantization": "q4_k_m"}, "scales of Q4_K"),
    ],
)
def test_nan_and_overflow_are_errors(wide, tmp_path, value, output, named):
    source = tmp_path / "in"
    source.mkdir()
    for name in ("config.json", "tokenizer.json"):
        (source / name).symlink_to(wide / name)
    tensors = load_file(wide / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = value
    save_file(tensors, source / "model.safetensors")
    with refused("non_finite", "blk.1.ffn_up.weight", named):
        to_gguf(source, **output)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_k_m"])
def test_a_gpu_loses_no_more(wide, name):
    (on_gpu, manifest), (on_cpu, _) = (to_gguf(wide, quantization=name, device=d, name=d) for d in ("cuda", "cpu"))
    assert manifest.stats.device.startswith("cuda")
    weights, expected = stored(to_gguf(wide)[0]), stored(on_cpu)
    for key, tensor in stored(on_gpu).items():
        got, want = (relative_error(values(item), values(weights[key])) for item in (tensor, expected[key]))
        assert got == pytest.approx(want, rel=0.01), key

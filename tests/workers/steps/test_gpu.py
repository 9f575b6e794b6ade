import shutil

import pytest
import torch

from tests.support.checks import assert_identical, save_model
from tests.workers.quantization.kit import DEQUANTIZE, FIXTURES, llama, quantize
from tests.workers.quantization.kit import WIDE as QUANTIZABLE
from tests.workers.steps.kit import ENCODER, Run, build, reshaping_chain, saved

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
WIDE = {"vocab_size": 6001, "hidden_size": 96}


def on_both(*job, **options):
    gpu, cpu = (Run(*job, device=device, memory_budget="16MiB", **options) for device in (DEVICE, "cpu"))
    assert gpu.manifest.stats.device.startswith(DEVICE)
    assert gpu.warnings == cpu.warnings
    return gpu.tensors, cpu.tensors


def assert_agree(*job):
    """TF32 would be off by about 1e-3. Float32 sums in another order are off by far less."""
    torch.testing.assert_close(*on_both(*job), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cast_gives_the_same_bits(tmp_path, dtype):
    tensors = {"w": torch.randn(3000, 1001), "tiny": 1e-6 * torch.randn(999), "ids": torch.arange(9)}
    assert_identical(*on_both(save_model(tmp_path / "in", tensors), output={"dtype": dtype}))


def test_a_chain_of_surgery_agrees(tmp_path):
    first, second = (saved(build("LlamaForCausalLM", seed=n, **WIDE), tmp_path / str(n)) for n in range(2))
    assert_agree(first, *(step for step in reshaping_chain(second) if step["op"] != "cast"))


def test_densifying_agrees(tmp_path):
    blocks = {
        "a.blkdiag1": torch.randn(4, 16, 200),
        "a.blkdiag2": torch.randn(4, 200, 16),
        "b": torch.randn(5, 99, 131),
    }
    assert_agree(save_model(tmp_path / "in", blocks), {"op": "densify_blockdiag", "match": "."})


def test_merge_lora_agrees(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = build("LlamaForCausalLM", **WIDE)
    source = saved(model, tmp_path / "in")
    config = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    assert_agree(source, {"op": "merge_lora", "adapter": saved(get_peft_model(model, config), tmp_path / "adapter")})


@pytest.mark.parametrize("method", ["tile", "linear"])
def test_text_positions_agree(tmp_path, method):
    source = saved(build("RobertaModel", ENCODER, max_position_embeddings=18), tmp_path / "in")
    assert_agree(source, {"op": "interpolate_positions", "length": 64, "method": method})


def test_image_positions_agree(tmp_path):
    source = saved(build("ViTModel", ENCODER, image_size=16, patch_size=4), tmp_path / "in")
    assert_agree(source, {"op": "interpolate_positions", "grid": [7, 7]})


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "fp8_block", "nf4"])
def test_quantizing_agrees(tmp_path, scheme):
    """A GPU may divide by multiplying, so a rare value gets the next code."""
    source = saved(llama(QUANTIZABLE), tmp_path / "in")
    gpu, cpu = (Run(source, quantize(scheme), device=device) for device in (DEVICE, "cpu"))
    assert gpu.manifest.quantization.mean_relative_error == pytest.approx(
        cpu.manifest.quantization.mean_relative_error, rel=0.01
    )
    ours, theirs = (Run(run.folder, DEQUANTIZE).tensors for run in (gpu, cpu))
    assert max(ours[name].dist(theirs[name]) / theirs[name].norm() for name in theirs) < 0.005
    assert_agree(cpu.folder, DEQUANTIZE | {"dtype": "float32"})


@pytest.mark.parametrize("name", ["gptq", "awq", "mxfp4", "modelopt"])
def test_dequantizing_gives_the_same_bits(tmp_path, name):
    assert_identical(*on_both(shutil.copytree(FIXTURES / name / "input", tmp_path / "in"), DEQUANTIZE))


def test_a_full_gpu_falls_back_to_the_cpu_with_a_warning(tmp_path):
    weight = torch.randn(3000, 1001)
    source = save_model(tmp_path / "in", {"w": weight})
    torch.cuda.empty_cache()
    # A cap on this process's own allocator, below its smallest block. The device itself is not touched.
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        run = Run(source, output={"dtype": "bfloat16"}, device=DEVICE)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in run.warnings
    assert run.manifest.stats.device == "cpu"
    assert_identical(run.tensors, {"w": weight.bfloat16()})

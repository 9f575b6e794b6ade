"""What `quantize` writes, transformers loads as the model that it was."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from typer.testing import CliRunner

from ckptforge.cli.recipes import build_recipe
from ckptforge_workers.cli.app import app
from ckptforge_workers.quantization import encoding
from ckptforge_workers.quantization.schemes.bnb_codes import nearest_in
from ckptforge_workers.tensors.passes import all_finite, widened
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.quantization.kit import (
    DEQUANTIZE,
    GPT2,
    UP,
    WIDE,
    assert_loads_as_it_dequantizes,
    changed,
    four_bit,
    llama,
    loaded,
    quantize,
)
from tests.workers.steps.kit import DECODER, ENCODER, Run, allowed, build, saved

ERRORS = {"fp8_dynamic": 0.026, "fp8_block": 0.026, "nf4": 0.092}
PLAIN_LISTS = {"fp8_dynamic": "ignore", "fp8_block": "modules_to_not_convert", "nf4": "llm_int8_skip_modules"}


@pytest.mark.parametrize("scheme", ERRORS)
def test_transformers_loads_each_scheme_and_the_errors_are_true(wide, scheme):
    run = Run(wide, quantize(scheme, ignore="down_proj"), output={"max_shard_size": "20KB"})
    before, after = read_model(wide), assert_loads_as_it_dequantizes(run)
    errors = {name: float(after[name].float().dist(was.float()) / was.float().norm()) for name, was in before.items()}
    errors = {name: error for name, error in errors.items() if error}
    figures = run.manifest.quantization
    assert (figures.scheme, figures.tensors, len(errors)) == (scheme, 6, 6)
    assert figures.worst_relative_error == pytest.approx(max(errors.values()), rel=0.01)
    assert figures.mean_relative_error == pytest.approx(ERRORS[scheme], rel=0.05)
    assert run.config["quantization_config"][PLAIN_LISTS[scheme]] == ["model.layers.0.mlp.down_proj", "lm_head"]
    assert run.manifest.model.parameters == sum(tensor.numel() for tensor in before.values())
    homes = json.loads((run.folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len({file for name, file in homes.items() if UP in name}) == 1


@pytest.mark.parametrize("scheme", ERRORS)
def test_one_pass_gives_what_two_jobs_give_whatever_the_budget(tmp_path, scheme, monkeypatch):
    monkeypatch.setattr(encoding, "TILE_ELEMENTS", 1000)
    model = llama(WIDE, tie_word_embeddings=True).float()
    model.get_submodule(UP).weight.mul_(1.001)[:128] = 0
    torch.save({f"module.{name}": item for name, item in model.state_dict().items()}, tmp_path / "pytorch_model.bin")
    model.config.save_pretrained(tmp_path)
    half = {"dtype": "float16"}
    one = Run(tmp_path, quantize(scheme), output=half, memory_budget="64KiB")
    two = Run(Run(tmp_path, output=half).folder, quantize(scheme), output={"format": "torch"})
    stored = torch.load(two.folder / "pytorch_model.bin")
    assert_identical(one.tensors, stored)
    assert one.manifest.quantization == two.manifest.quantization
    assert one.manifest.model.left_out == ["lm_head.weight"]
    assert one.manifest.stats.bytes_read < 1.3 * (tmp_path / "pytorch_model.bin").stat().st_size


def test_nf4_is_bitsandbytes_own_byte_for_byte(small, tmp_path):
    gpt2 = saved(build("GPT2LMHeadModel", GPT2), tmp_path / "gpt2")
    for number, plain in enumerate((small, gpt2)):
        theirs = saved(loaded(plain, quantization_config=four_bit()), tmp_path / str(number))
        assert_identical(Run(plain, quantize("nf4")).tensors, read_model(theirs))
    with refused("tensor_not_found", "no linear layer"):
        Run(gpt2, quantize("fp8_dynamic"))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    model = build("MixtralForCausalLM", **WIDE, num_local_experts=2).bfloat16()
    return saved(model, tmp_path_factory.mktemp("mixtral") / "plain")


@pytest.mark.parametrize(("scheme", "count"), [("fp8_dynamic", 10), ("fp8_block", 10), ("nf4", 4)])
def test_experts_are_quantized_where_loaders_take_them_and_routers_never(mixtral, scheme, count):
    run = Run(mixtral, quantize(scheme))
    assert_loads_as_it_dequantizes(run)
    assert run.manifest.quantization.tensors == count
    assert ("experts stay unquantized" in run.warnings) == (scheme == "nf4")
    plain = run.config["quantization_config"][PLAIN_LISTS[scheme]]
    assert {"model.layers.0.mlp.gate", "model.layers.0.block_sparse_moe.gate"} <= set(plain)


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "fp8_block"])
def test_one_ignored_expert_leaves_its_layers_all_plain(mixtral, scheme):
    run = Run(mixtral, quantize(scheme, ignore=r"experts\.1\.w2"))
    assert_loads_as_it_dequantizes(run)
    assert run.manifest.quantization.tensors == 4


def test_a_broad_pattern_rounds_neither_experts_nor_embeddings_as_loaded(mixtral):
    def changed_by(*match):
        after = Run(mixtral, DEQUANTIZE | {"loaded_as": {"scheme": "nf4", "match": list(match)}}).tensors
        return {name.split(".")[-2] for name, was in read_model(mixtral).items() if not torch.equal(after[name], was)}

    with refused("ambiguous_input", "experts.{0,1}.w1", "transformers 4"):
        changed_by("layers")
    assert changed_by("embed|q_proj") == {"q_proj"}
    assert changed_by(r"experts\.\d+") == {"w1", "w2", "w3"}


def test_a_vision_tower_and_its_projector_stay_plain(tmp_path):
    tower = ENCODER | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, "num_hidden_layers": 1}
    # Rows of whole blocks: with AVX-512, bitsandbytes misreads any others, also in its own files.
    sizes = {"text_config": DECODER | WIDE | {"model_type": "llama"}, "vision_config": tower, "image_token_index": 49}
    run = Run(saved(build("LlavaForConditionalGeneration", sizes).bfloat16(), tmp_path / "in"), quantize("nf4"))
    assert_loads_as_it_dequantizes(run, transformers.AutoModelForImageTextToText)
    assert {name.split(".")[0] for name in run.tensors if "absmax" in name} == {"language_model"}


def test_layers_that_loaders_fuse_stay_plain_together(tmp_path, small):
    run = Run(saved(llama(WIDE | {"head_dim": 32}), tmp_path / "in"), quantize("fp8_block", ignore="up_proj$"))
    assert {name.split(".")[-2] for name in run.tensors if "scale" in name} == {"o_proj", "down_proj"}
    assert all(words in run.warnings for words in ("128 does not divide", "q_proj", "gate_proj"))
    with refused("tensor_not_found", "sizes that 128 divides"):
        Run(small, quantize("fp8_block"))


def test_a_model_with_custom_code_goes_by_the_usual_names(tmp_path):
    tensors = {name: torch.ones(4, 4) for name in ("h.0.o_proj.weight", "h.0.mixing.weight", "lm_head.weight")}
    run = Run(save_model(tmp_path / "in", tensors, {"model_type": "own"}), quantize("fp8_dynamic"))
    assert run.tensors.keys() - tensors.keys() == {"h.0.o_proj.weight_scale"}
    assert sorted(run.config["quantization_config"]["ignore"]) == ["h.0.mixing", "lm_head"]


def test_refusals(small, tmp_path):
    with refused("tensor_not_found", "donw_proj", "down_proj"):
        Run(small, quantize("nf4", ignore=["donw_proj"]))
    with refused("unsupported_feature", "quantized already", "dequantize"):
        Run(small, quantize("nf4"), quantize("fp8_dynamic"))
    with refused("incomplete_checkpoint", UP):
        Run(changed(small, tmp_path / "gap", {f"{UP}.weight": None}), quantize("nf4"))
    with refused("non_finite", UP):
        Run(changed(small, tmp_path / "nan", {f"{UP}.weight": torch.full((200, 96), torch.nan)}), quantize("nf4"))


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "nf4"])
@pytest.mark.parametrize(
    ("step", "code", "words"),
    [
        ({"op": "keep", "match": r"\.weight$"}, "incomplete_checkpoint", "is missing"),
        ({"op": "rename", "match": r"up_proj\.weight$", "to": "up.weight"}, "incomplete_checkpoint", "is missing"),
        ({"op": "set_config", "values": {"quantization_config": None}}, "ambiguous_input", "no quantization_config"),
        ({"op": "cast", "dtype": "float16", "match": "mlp"}, "ambiguous_input", "would round"),
    ],
)
def test_a_later_step_cannot_spoil_quantized_weights(small, scheme, step, code, words):
    with refused(code, words, "allow: [unloadable]"):
        Run(small, quantize(scheme), step)


def test_whole_quantized_layers_can_be_kept(small):
    run = Run(small, quantize("fp8_dynamic"), {"op": "keep", "match": "up_proj"})
    assert run.tensors.keys() == {f"{UP}.weight", f"{UP}.weight_scale"}


def test_a_single_file_cannot_say_that_it_is_quantized(small, tmp_path):
    with refused("invalid_recipe", "single file", "allow: [unloadable]"):
        Run(small, quantize("fp8_dynamic"), output={"uri": tmp_path / "model.safetensors"})


def test_layers_that_the_model_lacks_stay_plain_with_a_warning(small):
    run = Run(small, {"op": "fuse", "parts": ["gate_proj", "up_proj"], "into": "gate_up_proj"}, quantize("nf4"))
    assert "no such layer: model.layers.0.mlp.gate_up_proj.weight" in run.warnings


def test_a_qlora_merge_is_not_rounded_back_to_its_base(small, tmp_path):
    lora = get_peft_model(llama(), LoraConfig(r=2, lora_alpha=0.2, target_modules=["up_proj"], init_lora_weights=False))
    base, merge = Run(small, quantize("nf4")).folder, {"op": "merge_lora", "adapter": saved(lora, tmp_path / "lora")}
    again = allowed("lost_in_rounding", "verification_failed", "nf4 again", base, DEQUANTIZE, merge, quantize("nf4"))
    assert torch.equal(again.tensors[f"{UP}.weight"], read_model(base)[f"{UP}.weight"])

    flags = ["--quantize", "FP8_dynamic", "--lora", merge["adapter"], "--dequantize"]
    done = CliRunner().invoke(app, list(map(str, ["convert", base, tmp_path / "out", *flags])))
    assert "fp8_dynamic, with a relative error of 2." in done.output
    steps = json.loads((tmp_path / "out/ckptforge.json").read_text())["steps"]
    assert [step["op"] for step in steps] == ["dequantize", "merge_lora", "quantize"]


def test_a_gguf_type_on_the_command_line_chooses_the_format():
    class Given(dict):
        def __missing__(self, _):
            return None

    output = build_recipe(Given(source="a", output="b", quantize="Q8_0")).output
    assert (output.format, output.quantization) == ("gguf", "q8_0")
    with refused("invalid_recipe", "Did you mean 'nf4'?"):
        build_recipe(Given(source="a", quantize="nf8"))


def test_the_fast_paths_agree_with_torch_on_every_edge():
    codes = torch.arange(256).byte().view(torch.float8_e4m3fn)
    finite = codes[codes.float().isfinite()]
    assert_identical({"": widened(finite)}, {"": finite.float()})
    assert (all_finite(finite), all_finite(codes), widened(codes).isnan().sum()) == (True, False, 2)
    for nearest in map(nearest_in, ("nf4", "fp4")):
        bounds = (nearest.table[1:] + nearest.table[:-1]) / 2
        values = torch.cat([torch.linspace(-1, 1, 9999), bounds, *(bounds.nextafter(bounds + way) for way in (1, -1))])
        assert torch.equal(nearest(values).long(), torch.bucketize(values, bounds))

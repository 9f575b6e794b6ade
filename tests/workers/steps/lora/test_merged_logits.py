"""The merged model gives the logits that PEFT's unmerged model gives."""

import peft
import pytest
import torch
import transformers as hf
from torch import nn

from ckptforge_workers import convert, load
from tests.support.checks import assert_identical, contents, read_model, refused, save_model
from tests.workers.steps.lora.models import (
    EXPERTS,
    PROMPT,
    QV,
    SIZES,
    TOKENS,
    VISION,
    Run,
    assert_same_logits,
    causal,
    gpt2,
    image,
    image_and_prompt,
    llama,
    llava,
    logits,
    train,
)


def mixtral(**changes):
    return causal("mixtral", num_local_experts=3, **changes)


def gpt_oss():
    return causal("gpt_oss", intermediate_size=32, num_local_experts=3, num_experts_per_tok=2)


def qwen3_moe(width=24):
    return causal("qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=width)


FAMILIES = {
    "llama": (llama, "all-linear", PROMPT),
    "qwen2": (lambda: causal("qwen2"), "all-linear", PROMPT),
    "gemma2": (lambda: causal("gemma2"), [*QV, "embed_tokens"], PROMPT),
    "phi3": (lambda: causal("phi3"), "all-linear", PROMPT),
    "gpt2": (gpt2, "all-linear", PROMPT),
    "gpt2-mixed": (lambda: gpt2(tie_word_embeddings=False), ["attn.c_proj", "lm_head"], PROMPT),
    "gpt_neox": (lambda: causal("gpt_neox"), ["query_key_value", "dense", "lm_head"], PROMPT),
    "gpt_bigcode": (lambda: hf.GPTBigCodeForCausalLM(hf.GPTBigCodeConfig(**SIZES, **TOKENS)), ["c_proj"], PROMPT),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, **TOKENS)), ["query", "dense"], PROMPT),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(d_model=32, d_kv=8, d_ff=40, num_layers=1, **TOKENS)),
        ["q", "wo"],
        {**PROMPT, "decoder_input_ids": PROMPT["input_ids"]},
    ),
    "mixtral": (mixtral, "all-linear", PROMPT),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION)), [*QV, "fc2", "projection"], image()),
    "llava": (llava, ["q_proj", "linear_1", "lm_head"], image_and_prompt()),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    build, targets, inputs = FAMILIES[family]
    assert Run.of(tmp_path, build(), targets).check(inputs=inputs).warnings == []


OPTIONS = {
    "rslora": {"r": 8, "use_rslora": True},
    "patterns": {
        "rank_pattern": {"v_proj": 2, r"^model\.layers\.1\..*": 6},
        "alpha_pattern": {"layers.0.self_attn.q_proj": 3, "proj": 99, "q_proj": 20},
    },
    "factor bias": {"lora_bias": True},
    "all biases": {"bias": "all"},
    "own biases": {"bias": "lora_only"},
    "dora": {"use_dora": True, "targets": [*QV, "embed_tokens"]},
    "saved modules": {"modules_to_save": ["norm", "lm_head"]},
    "tokens": {"trainable_token_indices": {"embed_tokens": [40, 7], "lm_head": [9]}},
    "pissa": {"init_lora_weights": "pissa", "targets": [*QV, "embed_tokens"]},
    "pissa with dora": {"init_lora_weights": "pissa", "use_dora": True},
    "olora": {"init_lora_weights": "olora"},
    "some layers": {"layers_to_transform": [1]},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("place", ["adapter", "inside the source", "state dict as adapter"])
def test_option(tmp_path, option, place):
    run = Run.of(tmp_path, llama(attention_bias=True), **OPTIONS[option])
    if place == "adapter":
        assert run.check().warnings == []
    elif place == "inside the source":
        assert run.check({"op": "merge_lora"}, source=run.save_state_dict("module._orig_mod.")).warnings == []
    else:
        run.check(run.step(adapter=run.save_state_dict()))


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "olora"}, {"init_lora_weights": "pissa"}]
)
def test_in_out_weights(tmp_path, options):
    Run.of(tmp_path, gpt2(), "all-linear", **options).check()


def test_square_in_out_weight_is_told_by_its_siblings_when_there_is_no_config(tmp_path):
    run = Run.of(tmp_path, gpt2(tie_word_embeddings=False), ["attn.c_proj", "lm_head"])
    run.edit_config(fan_in_fan_out=False)
    run.check()
    (run.base / "config.json").unlink()
    assert_identical(load(run.base, [run.step()]), read_model(run.output))


@pytest.mark.parametrize("parameters", [EXPERTS[::-1], EXPERTS[:1], [EXPERTS[1]]], ids=["both", "gate_up", "down"])
@pytest.mark.parametrize(
    "build",
    [mixtral, gpt_oss, lambda: qwen3_moe(32), lambda: qwen3_moe(16)],
    ids=["mixtral", "gpt_oss", "square down", "square gate_up"],
)
def test_experts(tmp_path, build, parameters):
    run = Run.of(tmp_path, build(), [], target_parameters=parameters, rank_pattern={"gate_up_proj": 2})
    assert run.check().warnings == []
    run.check({"op": "merge_lora"}, {"op": "standard_names"}, source=run.save_state_dict())


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.plane = nn.Conv1d(6, 10, 3, padding=1), nn.Conv2d(10, 10, (1, 3), padding=(0, 1))
        self.volume, self.grouped = nn.Conv3d(10, 8, (2, 3, 3), padding=1), nn.Conv3d(8, 8, 1, groups=2)
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = self.plane(self.line(x).unflatten(-1, (4, 4)))
        x = self.grouped(self.volume(x.unflatten(2, (2, 2)))).flatten(2).transpose(1, 2)
        return self.attention(x, x, x)[0]


def adapted_layers(folder, targets, **options):
    model = Layers()
    save_model(folder / "base", model.state_dict())
    wrapped = train(model, targets, **options)
    wrapped.save_pretrained(folder / "adapter")
    return wrapped, [{"op": "merge_lora", "adapter": folder / "adapter"}]


@pytest.mark.parametrize(
    ("targets", "dora"), [(["line", "plane", "volume", "attention"], False), (["line", "plane", "volume"], True)]
)
def test_convolutions_and_attention(tmp_path, targets, dora):
    wrapped, steps = adapted_layers(tmp_path, targets, use_dora=dora)
    merged, inputs = Layers(), {"x": torch.randn(2, 6, 16)}
    merged.load_state_dict(load(tmp_path / "base", steps))
    assert_same_logits(logits(merged, inputs), logits(wrapped, inputs))


def test_grouped_convolution_is_refused(tmp_path):
    _, steps = adapted_layers(tmp_path, ["grouped"])
    with refused("unsupported_feature", "grouped.weight"):
        load(tmp_path / "base", steps)


def test_two_scaled_adapters(tmp_path):
    run = Run.of(tmp_path, llama())
    train(hf.LlamaForCausalLM.from_pretrained(run.base), ["q_proj", "up_proj"], r=2).save_pretrained(
        tmp_path / "second"
    )
    run.wrapped.load_adapter(tmp_path / "second", "second")
    run.wrapped.add_weighted_adapter(["default", "second"], [0.7, -0.4], "mix", combination_type="cat")
    run.wrapped.set_adapter("mix")
    run.check(run.step(scale=0.7), run.step(adapter=tmp_path / "second", scale=-0.4))


@pytest.fixture
def many_tiles(tmp_path):
    model = causal("mixtral", vocab_size=20_000, intermediate_size=3000, num_local_experts=3, num_hidden_layers=1)
    return Run.of(tmp_path, model, ["embed_tokens", "lm_head"], use_dora=True)


def test_tensors_of_many_tiles_do_not_depend_on_the_budget(many_tiles):
    run = many_tiles
    first = run.check()
    recipe = {"source": run.base, "steps": [run.step()], "output": run.folder / "again"}
    second = convert(recipe, memory_budget="2MiB")
    assert contents(run.folder / "again")["model.safetensors"] == contents(run.output)["model.safetensors"]
    assert second.steps[0].details == first.steps[0].details


def test_fused_experts_whose_tiles_cross_experts(tmp_path):
    model = causal("gpt_oss", intermediate_size=3000, num_local_experts=3, num_experts_per_tok=2, num_hidden_layers=1)
    Run.of(tmp_path, model, [], target_parameters=EXPERTS).check()


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(many_tiles):
    run = many_tiles
    for device in ("cpu", "cuda"):
        convert({"source": run.base, "steps": [run.step()], "output": run.folder / device}, device=device)
    torch.testing.assert_close(read_model(run.folder / "cuda"), read_model(run.folder / "cpu"))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_model(tmp_path, hub_model, name):
    source = hub_model(name)
    wrapped = train(hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), "all-linear", lora_alpha=4)
    wrapped.save_pretrained(tmp_path / "adapter")
    run = Run(tmp_path, wrapped)
    manifest = run.convert(source=source, dtype="float32")
    truth = logits(wrapped.double())  # in float32, thirty layers round by more than the tolerance on some CPUs
    assert_same_logits(logits(hf.AutoModelForCausalLM.from_pretrained(run.output).double()), truth)
    with peft.PeftModel.disable_adapter(wrapped):
        assert (logits(wrapped) - truth).abs().max() > 0.1
    assert manifest.warnings == []

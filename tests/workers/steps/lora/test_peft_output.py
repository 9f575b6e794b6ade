import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf

from ckptforge_workers import convert
from tests.support.checks import assert_identical, read_model, refused
from tests.support.synthetic_zero import write_zero
from tests.workers.steps.lora.models import EXPERTS, FIXTURES, QV, Run, assert_same_logits, causal, llama, logits

TRAINER = FIXTURES / "trainer-zero3"


def extract(source, folder, **output):
    return convert({"source": source, "output": {"uri": folder / "extracted", "format": "peft", **output}})


def reloaded(base, folder):
    return peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(base), folder / "extracted")


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"targets": [*QV, "embed_tokens"], "use_dora": True},
        {"modules_to_save": ["lm_head", "norm"], "lora_bias": True},
        {"bias": "all"},
        {"bias": "lora_only"},
        {"trainable_token_indices": [40, 7]},
        {"target_parameters": EXPERTS},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_tensors_are_those_that_peft_saves(tmp_path, options, with_base):
    model = causal("qwen2_moe", num_experts=4, moe_intermediate_size=8, tie_word_embeddings=True)
    run = Run.of(tmp_path, model, saving={"save_embedding_layers": False}, **options)
    source = {"uri": run.save_state_dict("_fsdp_wrapped_module."), "base": run.base if with_base else None}
    extract(source, tmp_path)
    assert_identical(read_model(tmp_path / "extracted"), read_model(run.adapter))
    assert_same_logits(logits(reloaded(run.base, tmp_path)), logits(run.wrapped))


def test_trainer_checkpoint_of_zero3(tmp_path):
    manifest = extract(TRAINER / "checkpoint", tmp_path)
    assert sorted(file.name for file in manifest.files) == ["adapter_config.json", "adapter_model.safetensors"]
    want = read_model(TRAINER)
    got = reloaded(TRAINER / "base", tmp_path).merge_and_unload().state_dict()
    torch.testing.assert_close({name: got[name] for name in want}, want)


@pytest.mark.parametrize("layout", ["zero3", "fsdp"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_frozen_weights_are_not_read_and_a_config_is_made(tmp_path, layout):
    options = {"rank_pattern": {"v_proj": 2}, "modules_to_save": ["model.norm"], "use_dora": True}
    run = Run.of(tmp_path, llama(vocab_size=20_000), **options)
    tensors = dict(run.wrapped.named_parameters())
    trained = {name: tensor.detach() for name, tensor in tensors.items() if tensor.requires_grad}
    frozen = {name: tensor for name, tensor in tensors.items() if name not in trained}
    if layout == "zero3":
        write_zero(tmp_path / "run", trained, 3, 3, frozen=frozen)
    else:
        dcp.save({"model": run.wrapped.state_dict()}, checkpoint_id=tmp_path / "run")
    with refused("ambiguous_input", "alpha"):
        extract(tmp_path / "run", tmp_path)
    manifest = extract(tmp_path / "run", tmp_path, alpha=12)
    assert manifest.stats.bytes_read < sum(tensor.nbytes for tensor in frozen.values()) / 5
    assert_same_logits(logits(reloaded(run.base, tmp_path)), logits(run.wrapped))


def test_one_of_several_adapters(run):
    run.wrapped.add_adapter("style", peft.LoraConfig(target_modules=["up_proj"]))
    with refused("ambiguous_input", "adapter_name"):
        extract(run.save_state_dict(), run.folder)
    extract(run.folder / "run", run.folder, adapter_name="default")
    assert_identical(read_model(run.folder / "extracted"), read_model(run.adapter))


def test_a_saved_adapter_is_cast(run):
    extract(run.adapter, run.folder, dtype="bfloat16")
    want = {name: tensor.bfloat16() for name, tensor in read_model(run.adapter).items()}
    assert_identical(read_model(run.folder / "extracted"), want)


def test_what_is_not_a_whole_adapter_is_refused(run):
    with refused("tensor_not_found", "no LoRA factors"):
        extract(run.base, run.folder)
    with refused("incomplete_checkpoint", "ZeRO-3"):
        extract(TRAINER / "checkpoint/adapter_model.safetensors", run.folder)
    run.edit_tensors(dict.popitem)
    with refused("incomplete_checkpoint", "other factor"):
        extract(run.adapter, run.folder)
    with refused("invalid_recipe", "format peft"):
        run.convert(alpha=12)

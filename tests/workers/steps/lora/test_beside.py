"""Nothing that a run trained is dropped, wherever it saved that."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from ckptforge_workers import convert
from tests.support.checks import assert_identical, read_model, refused
from tests.workers.steps.lora.models import Run, image_and_prompt, jitter, llama, llava

TEXT_ONLY = r".*language_model.*\.(q|v)_proj"


def also_trained(run, word):
    tensors = {name: parameter for name, parameter in run.wrapped.named_parameters() if word in name}
    jitter(tensors.values())
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", ["non_lora_trainables.bin", "mm_projector.bin"])
def test_a_projector_beside_the_adapter_is_applied(tmp_path, name):
    run = Run.of(tmp_path, llava(), TEXT_ONLY)
    torch.save(also_trained(run, "projector"), run.adapter / name)
    torch.save({"state": {}}, run.adapter / "optimizer.pt")
    torch.save(run.wrapped.state_dict(), run.adapter / "pytorch_model_fsdp.bin")
    run.check(inputs=image_and_prompt())


def test_a_vision_tower_in_a_folder_of_its_own_is_applied(tmp_path):
    run = Run.of(tmp_path, llava(), TEXT_ONLY)
    also_trained(run, "vision_tower")
    run.wrapped.get_base_model().model.vision_tower.save_pretrained(run.adapter / "vision_tower")
    run.check(inputs=image_and_prompt())


def test_a_trained_embedding_stays_tied(tmp_path):
    run = Run.of(tmp_path, llama(tie_word_embeddings=True))
    save_file(also_trained(run, "embed_tokens"), run.adapter / "non_lora_trainables.safetensors")
    run.check()
    assert run.config["tie_word_embeddings"] is True


def test_weights_that_are_not_understood_are_refused_by_name(run):
    save_file({"gate.weight": torch.ones(2)}, run.adapter / "router.safetensors")
    with refused("ambiguous_input", "router.safetensors", "unknown_weights"):
        run.convert()
    run.check(allow="unknown_weights")


def test_a_whole_model_beside_the_adapter_is_not_taken_for_a_part(run):
    torch.save(read_model(run.base), run.adapter / "merged.pt")
    with refused("ambiguous_input", "merged.pt"):
        run.convert()


def test_a_value_head_comes_along(run):
    save_file({"v_head.summary.weight": torch.ones(1, 32)}, run.adapter / "value_head.safetensors")
    run.check()
    assert (run.output / "value_head.safetensors").read_bytes() == (run.adapter / "value_head.safetensors").read_bytes()


def test_a_state_dict_gives_what_was_trained_and_not_its_rounding(run):
    norms, base = also_trained(run, "model.norm"), read_model(run.base)
    folder = run.save_state_dict()
    state = torch.load(folder / "model.pt")
    torch.save(
        {name: item if name in norms or "lora_" in name else item.bfloat16() for name, item in state.items()},
        folder / "model.pt",
    )
    run.check(run.step(adapter=folder))
    got = read_model(run.output)
    assert_identical({"head": got["lm_head.weight"]}, {"head": base["lm_head.weight"]})


def test_the_live_config_is_taken_and_earlier_steps_still_hold(run):
    live = json.loads((run.base / "config.json").read_text())
    live |= {"eos_token_id": 7, "use_cache": False, "quantization_config": {"quant_method": "bitsandbytes"}}
    (run.adapter / "config.json").write_text(json.dumps(live))
    (run.adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    run.check({"op": "set_config", "values": {"bos_token_id": 5}}, run.step())
    assert [run.config.get(key) for key in ("eos_token_id", "bos_token_id", "use_cache", "quantization_config")] == [
        7,
        5,
        True,
        None,
    ]
    assert hf.GenerationConfig.from_pretrained(run.output).eos_token_id == 7


@pytest.mark.parametrize(("tokenizer", "padding"), [(True, 9), (False, 2)])
def test_a_language_model_that_becomes_a_classifier_takes_batches(tmp_path, tokenizer, padding):
    def classifier(folder):
        return hf.LlamaForSequenceClassification.from_pretrained(folder, pad_token_id=padding)

    run = Run.of(tmp_path, llama(pad_token_id=None), load=classifier, task_type="SEQ_CLS")
    if tokenizer:
        settings = {"pad_token": "<pad>", "added_tokens_decoder": {"9": {"content": "<pad>"}}}
        (run.adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    run.check(inputs={"input_ids": torch.tensor([[5, 6, 7], [5, 6, padding]])})
    assert run.config["pad_token_id"] == padding


def test_the_config_in_a_diffusers_header_is_read(tmp_path):
    run = Run.of(tmp_path, llama(), use_rslora=True)
    config = json.loads((run.adapter / "adapter_config.json").read_text())
    tensors = {
        name.replace("base_model.model.", "transformer."): item for name, item in read_model(run.adapter).items()
    }
    header = {"lora_adapter_metadata": json.dumps({f"transformer.{key}": value for key, value in config.items()})}
    save_file(tensors, tmp_path / "pytorch_lora_weights.safetensors", header)
    run.check(run.step(adapter=tmp_path / "pytorch_lora_weights.safetensors"))


def test_two_files_for_one_tensor_are_refused(run):
    for name in ("non_lora_trainables.bin", "first_norms.bin"):
        torch.save(also_trained(run, "model.norm"), run.adapter / name)
    with refused("ambiguous_input", "non_lora_trainables.bin", "first_norms.bin"):
        run.convert()


def test_what_was_overwritten_from_beside_cannot_be_unmerged(run):
    torch.save(also_trained(run, "model.norm"), run.adapter / "non_lora_trainables.bin")
    with refused("unsupported_feature", "model.norm.weight"):
        run.convert(run.step(), run.step("unmerge_lora"))


def test_an_adapter_as_the_output_takes_its_companions_along(run):
    torch.save(also_trained(run, "model.norm"), run.adapter / "non_lora_trainables.bin")
    convert({"source": run.adapter, "output": {"uri": run.folder / "again", "format": "peft"}})
    run.check(run.step(adapter=run.folder / "again"))


def test_a_whole_tensor_does_not_undo_an_earlier_merge(tmp_path):
    first = Run.of(tmp_path / "first", llama(), ["lm_head"], saving={"save_embedding_layers": False})
    second = Run.of(tmp_path / "second", llama(), modules_to_save=["lm_head"])
    with refused("ambiguous_input", "lm_head.weight", "dropped_training"):
        first.convert(first.step(), second.step())
    first.convert(second.step(), first.step())


def test_a_state_dict_gives_a_head_of_which_only_the_last_rows_were_trained(tmp_path):
    run = Run.of(tmp_path, llama(vocab_size=2200))
    jitter([run.wrapped.get_base_model().lm_head.weight[-2:]])
    run.check(run.step(adapter=run.save_state_dict()))


def test_a_model_with_an_adapter_in_its_own_folder(run):
    """transformers loads such a folder as the model with the adapter on it."""
    run.wrapped.save_pretrained(run.base)
    with refused("ambiguous_input", "adapter_model.safetensors", "dropped_training"):
        convert({"source": run.base, "output": run.output})
    run.check(run.step(adapter=run.base / "adapter_model.safetensors"), source=run.base / "model.safetensors")
    run.check(run.step(adapter=run.base / "adapter_model.safetensors"))
    with refused("ambiguous_input", "adapter_model.safetensors", "dropped_training"):
        run.convert()  # which merges another

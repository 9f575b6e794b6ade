"""What an output takes from the running model, and what it must not tell."""

import json
import logging

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainerCallback

from ckptforge.hooks.holding import holds_in
from ckptforge.hooks.transformers import ConvertCallback
from ckptforge.storage.copies import HELD
from ckptforge_workers import convert
from tests.service.hooks.kit import Switch, held_steps, llama, loaded, make_trainer, recorded, saved_base, tokenizer
from tests.service.hooks.loops import LOOPS, with_trainer
from tests.support.checks import assert_identical, contents
from tests.support.servers import free_port

OLD, NEW = "0" * 40, "1" * 40


@pytest.fixture(params=LOOPS)
def publish(request, service, folder):
    def run(model, **options):
        options = {"client": service.url, "output": folder / "out", "wait": True} | options
        LOOPS[request.param](folder, 1, None, None, options, model)
        return folder / "out"

    return run


def from_base(folder):
    return AutoModelForCausalLM.from_pretrained(saved_base(folder / "base"))


def test_the_output_has_the_live_configs_and_the_tokenizer_of_the_loaded_model(publish, service, folder):
    model = from_base(folder)
    model.config.eos_token_id, model.generation_config.eos_token_id = 5, [5, 6]
    (folder / "run").mkdir()
    llama().config.save_pretrained(folder / "run")  # from an earlier run
    output = publish(model)
    assert_identical(loaded(output), recorded(folder, 1))
    assert json.loads((output / "config.json").read_text())["eos_token_id"] == 5
    assert GenerationConfig.from_pretrained(output).eos_token_id == [5, 6]
    assert AutoTokenizer.from_pretrained(output)("w7 w9").input_ids == [7, 9]

    assert [name for name, data in contents(output).items() if folder.name.encode() in data] == []
    manifest = json.loads((output / "ckptforge.json").read_text())
    name = manifest["training"]["checkpoint"]
    assert name in ("checkpoint-1", "step=1.ckpt", "global_step1")
    assert (manifest["recipe"]["source"]["uri"], HELD in str(manifest)) == (name, False)
    job = service.job(manifest["job_id"])
    assert job["recipe"]["training"]["checkpoint"] == str(folder / "run" / name)
    assert job["metadata"]["run"] == manifest["training"]["run"]


def test_a_grown_vocabulary_gets_the_given_tokenizer_and_never_the_old_one(publish, folder, caplog):
    model = from_base(folder)
    model.resize_token_embeddings(38, mean_resizing=False)
    assert not list(publish(model).glob("token*"))
    assert "give the hook its `tokenizer`" in caplog.text
    output = publish(model, tokenizer=tokenizer("<end>"), output={"uri": folder / "out", "if_exists": "replace"})
    assert AutoTokenizer.from_pretrained(output)("<end>").input_ids == [37]


def test_the_trainers_tokenizer_outranks_that_of_the_loaded_model(service, folder):
    callback = ConvertCallback(service.url, output=folder / "out", wait=True)
    trainer = make_trainer(from_base(folder), folder, [callback], max_steps=1)
    trainer.processing_class = tokenizer()
    trainer.processing_class.chat_template = "{{ messages }}"
    trainer.train()
    assert AutoTokenizer.from_pretrained(folder / "out").chat_template == "{{ messages }}"


def test_a_refusal_can_be_allowed(service, folder):
    options = {"client": service.url, "output": folder / "out", "wait": True, "allow": ["non_finite"]}
    with_trainer(folder, 1, None, 1, options)
    assert loaded(folder / "out")["model.embed_tokens.weight"].isnan().all()


def test_the_code_that_the_config_names_comes_from_the_loaded_model(publish, folder):
    model = from_base(folder)
    model.config.auto_map = {"AutoModel": "modeling.Net"}
    for name, text in {"modeling.py": "from .layers import Block", "layers.py": "", "train.py": ""}.items():
        (folder / "base" / name).write_text(text)
    assert sorted(path.name for path in publish(model).glob("*.py")) == ["layers.py", "modeling.py"]


def test_a_jobs_warnings_reach_the_hooks_log(publish, folder, caplog):
    model = llama()
    model.model.norm.double()
    model.lm_head.double()
    output = publish(model)
    warnings = json.loads((output / "ckptforge.json").read_text())["warnings"]
    logged = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings
    assert {f"ckptforge: step 1: {warning}" for warning in warnings} <= set(logged)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A cache with two revisions of owner/name, of which the main branch names the new one. No request is sent."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr("transformers.utils.hub.is_offline_mode", lambda: True)
    repository, changed = tmp_path / "cache/models--owner--name", llama()
    changed.model.layers[0].mlp.down_proj.weight.data.mul_(1.05)
    saved_base(repository / f"snapshots/{OLD}")
    saved_base(repository / f"snapshots/{NEW}", changed)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(NEW)
    return repository


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], **options))


def held_by(model, service, folder, **options):
    """Nothing is submitted, so no worker goes to the Hub."""
    options |= {"client": Switch(service, up=False).client, "wait_seconds": 0}
    with_trainer(folder, 1, None, None, options, model)
    return holds_in(folder / "run" / HELD)


@pytest.mark.parametrize(("revision", "commit"), [("main", NEW), (OLD, OLD)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_base_is_pinned_to_the_commit_that_was_loaded(service, folder, hub, revision, commit, dtype):
    model = with_lora(AutoModelForCausalLM.from_pretrained("owner/name", revision=revision, dtype=dtype))
    (hold,) = held_by(model, service, folder)
    assert hold.ticket.request["recipe"]["source"] == f"hf://owner/name@{commit}"
    assert LoraConfig.from_pretrained(hold.files / "checkpoint-1").revision == commit
    hold.remove()


def test_a_base_that_cannot_be_checked_has_to_be_given(service, folder, hub, monkeypatch, caplog):
    model = with_lora(AutoModelForCausalLM.from_pretrained("owner/name"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "another cache"))
    assert held_by(model, service, folder) == []
    assert "base cannot be checked" in caplog.text
    (hold,) = held_by(model, service, folder, source={"base": "s3://models/base"})
    assert hold.ticket.request["recipe"]["source"]["uri"] == "s3://models/base"
    hold.remove()


def test_the_tokenizer_of_a_model_from_the_hub_comes_along(service, folder, hub):
    (hold,) = held_by(AutoModelForCausalLM.from_pretrained("owner/name"), service, folder)
    assert AutoTokenizer.from_pretrained(hold.files / "checkpoint-1")("w7").input_ids == [7]
    hold.remove()


def test_an_adapter_on_a_changed_model_is_not_merged_into_the_original(service, folder, caplog):
    tuned = with_lora(from_base(folder), init_lora_weights=False).merge_and_unload()
    assert held_by(with_lora(tuned), service, folder) == []
    assert "q_proj.weight is not as in" in caplog.text


def test_a_base_whose_shards_replaced_others_is_checked_too(service, folder, caplog):
    output = {"uri": folder / "base", "max_shard_size": "4kB", "if_exists": "replace"}
    for _ in range(2):
        convert({"source": saved_base(folder / "source"), "output": output})
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    assert held_by(with_lora(model), service, folder) == []
    assert "up_proj.weight is not as in" in caplog.text


def test_an_adapter_is_not_merged_into_a_model_that_has_taken_its_bases_place(service, folder, caplog):
    class Replacer(TrainerCallback):
        def on_save(self, *_, **__):
            other = llama()
            other.model.layers[0].mlp.up_proj.weight.data.mul_(2)
            other.save_pretrained(folder / "other")
            (folder / "other/model.safetensors").replace(folder / "base/model.safetensors")

    model = with_lora(AutoModelForCausalLM.from_pretrained(saved_base(folder / "base")))
    callback = ConvertCallback(Switch(service, up=False).client, output=folder / "out", wait_seconds=0)
    make_trainer(model, folder, [callback, Replacer()], max_steps=2).train()
    assert held_steps(folder / "run") == [1]
    assert "step 2 is not converted: The frozen model.layers.0.mlp.up_proj.weight is not as in" in caplog.text
    holds_in(folder / "run" / HELD)[0].remove()

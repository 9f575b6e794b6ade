"""Files beside the weights that change with them, as real loaders find them at each instant of a `replace`."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from ckptforge.publication.audit import audit
from tests.service.publication.kit import OUT, attempt, model, with_modules
from tests.support.checks import EXAMPLE, EXAMPLE_WEIGHTS, contents, refused, save_model

TOKENS = torch.tensor([[1, 2, 3]])


def instants(store, old, new, **output):
    """What the folder shows after each request, from the old output to the new."""
    attempt(old, **output)
    shown = []

    def look(_):
        files = {name: data for name, data in store.contents("out").items() if "ckptforge" not in name}
        if files not in shown:
            shown.append(files)

    store.after = look
    attempt(new, **output)
    return shown


def assert_old_then_error_then_new(shown, folder, load):
    def loaded(files):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for name, data in files.items():
            (folder / name).write_bytes(data)
        try:
            return load(folder)
        except (OSError, ValueError):
            return None

    old, *between, new = map(loaded, shown)
    assert None not in (old, new)
    assert old != new
    phases = [[old, None, new].index(found) for found in between]
    assert phases == sorted(phases)
    assert 1 in phases


def llama(folder, number, **settings):
    weights = {name: tensor * number for name, tensor in load_file(EXAMPLE_WEIGHTS).items()}
    save_model(folder, weights, json.loads((EXAMPLE / "config.json").read_text()) | settings)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": number}))
    words = Tokenizer(models.WordLevel({"?": 0, "a": number, "b": 3 - number}, "?"))
    PreTrainedTokenizerFast(tokenizer_object=words, unk_token="?").save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("settings", "output"), [({"hidden_act": "gelu"}, {}), ({}, {"max_shard_size": "20kB"})])
def test_transformers_gets_one_model_or_an_error(direct, tmp_path, settings, output):
    """With the same config too, since transformers passes over a generation config that it cannot read."""
    old, new = llama(tmp_path / "1", 1), llama(tmp_path / "2", 2, **settings)
    (new / "chat_template.jinja").write_text("new")

    def load_model(folder):
        found = AutoModelForCausalLM.from_pretrained(folder)
        return found(TOKENS).logits.tolist(), found.generation_config.eos_token_id

    def load_tokenizer(folder):
        found = AutoTokenizer.from_pretrained(folder)
        return found.encode("a"), found.chat_template

    shown = instants(direct, old, new, **output)
    for load in (load_model, load_tokenizer):
        assert_old_then_error_then_new(shown, tmp_path / "seen", load)


def test_peft_gets_one_adapter_or_an_error(direct, tmp_path):
    base = llama(tmp_path / "base", 1)
    for number in (1, 2):
        config = LoraConfig(r=2, lora_alpha=number, target_modules=["v_proj"], init_lora_weights=False)
        get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / str(number))
        save_file({"head": torch.tensor(number)}, tmp_path / f"{number}/value_head.safetensors")

    def load(folder):
        found = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
        return found(TOKENS).logits.tolist(), load_file(folder / "value_head.safetensors")["head"].item()

    shown = instants(direct, tmp_path / "1", tmp_path / "2", format="peft")
    assert_old_then_error_then_new(shown, tmp_path / "seen", load)


def test_side_files_that_stay_the_same_are_not_touched(direct, tmp_path):
    old, new = model(tmp_path / "1", 1), model(tmp_path / "2", 2)
    shutil.copy(old / "merges.txt", new)
    attempt(old)
    requests = []
    direct.after = requests.append
    for source in (new, old):
        attempt(source)
    assert {request.operation for request in requests if request.key == "out/merges.txt"} == {"HeadObject"}
    assert audit(OUT).intact


def test_a_first_output_shows_its_main_weights_last(direct, tmp_path):
    source, shown = model(tmp_path / "1", 1), []
    save_file({"head": torch.ones(1)}, source / "value_head.safetensors")
    direct.after = lambda _: shown.append(direct.contents("out"))
    attempt(source)
    assert {"value_head.safetensors", "merges.txt"} < next(
        set(files) for files in shown if "model.safetensors" in files
    )


def test_a_module_that_is_dropped_leaves_no_folder(tmp_path):
    attempt(with_modules(model(tmp_path / "1", 1), "2_Dense"), tmp_path / "out")
    assert (tmp_path / "out/2_Dense/model.safetensors").exists()
    attempt(model(tmp_path / "2", 2), tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"ckptforge.json", "merges.txt", "model.safetensors"}


def test_a_copied_output_that_appears_in_an_empty_place_is_not_mixed_in(tmp_path, monkeypatch):
    attempt(model(tmp_path / "1", 1), tmp_path / "other")

    def copy(prepared, files):
        shutil.copytree(tmp_path / "other", tmp_path / "out", dirs_exist_ok=True)

    monkeypatch.setattr("ckptforge_workers.engine.conversion._manifest", copy)
    with refused("output_exists", "just appeared"):
        attempt(model(tmp_path / "2", 2), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "other")

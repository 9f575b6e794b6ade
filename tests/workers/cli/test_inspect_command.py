import json

import loralib
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from ckptforge.storage import Storage
from ckptforge_workers.cli.app import app
from tests.support.checks import EXAMPLE
from tests.workers.readers.saving import save


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def test_a_deepspeed_checkpoint_as_json():
    found = json.loads(inspect(EXAMPLE, "--json").stdout)
    assert (found["format"], found["model_type"], found["source"]["tag"]) == ("deepspeed", "llama", "global_step3")
    assert found["facts"].items() >= {"stage": 3, "ranks": 2, "step": 3}.items()
    assert found["ties"] == [["model.embed_tokens.weight", "lm_head.weight"]]
    assert (found["parameters"], found["bytes_by_dtype"]) == (9760, {"float32": 39040})
    assert found["tensors"]["lm_head.weight"] == {"shape": [101, 20], "dtype": "float32"}


def test_layers_fold_only_where_they_agree(tmp_path):
    state = {f"layers.{layer}.w": torch.ones(2, 3 if layer < 4 else 5) for layer in range(5)}
    path = save(tmp_path / "m.ckpt", {"state_dict": state | {"\x1b[2J": torch.ones(1)}, "global_step": 70})
    lines = [" ".join(line.split()) for line in inspect(path).stdout.splitlines()]
    assert "Format torch, step 70" in lines
    assert lines[-3:] == [
        "layers.{0..3}.w 4 [2, 3] float32 24",
        "layers.4.w 1 [2, 5] float32 10",
        "\\x1b[2J 1 [1] float32 1",
    ]


def factors(module, rank, a="lora_A.weight", b="lora_B.weight"):
    return {f"{module}.{a}": torch.ones(rank, 6), f"{module}.{b}": torch.ones(6, rank)}


def test_an_adapters_rank_alpha_and_base(tmp_path):
    save_file(
        factors("base_model.model.q", 4) | factors("base_model.model.v", 2), tmp_path / "adapter_model.safetensors"
    )
    assert "LoRA, rank 2 and 4, alpha not recorded, on 2 modules, base not recorded" in inspect(tmp_path).stdout
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 16, "base_model_name_or_path": "org/base", "use_rslora": True}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"alpha_pattern": {"v": 0.5}}))
    assert "Adapter rsLoRA, rank 2 and 4, alpha 0.5 and 16, on 2 modules, for org/base\n" in inspect(tmp_path).stdout
    assert json.loads(inspect(EXAMPLE, "--json").stdout)["adapters"] == []


def test_adapters_inside_a_state_dict_and_in_kohyas_file(tmp_path):
    state = {"q.base_layer.weight": torch.ones(6, 6)}
    for name, rank in (("default", 2), ("other", 3)):
        state |= factors("q", rank, f"lora_A.{name}.weight", f"lora_B.{name}.weight")
    found = json.loads(inspect(save(tmp_path / "m.pt", state), "--json").stdout)["adapters"]
    assert [(adapter["name"], adapter["ranks"]) for adapter in found] == [("default", [2]), ("other", [3])]
    header = {"ss_network_alpha": "1.0", "ss_sd_model_name": "sd15.ckpt"}
    save_file(factors("lora_te_q", 4, "lora_down.weight", "lora_up.weight"), tmp_path / "k.safetensors", header)
    assert "LoRA, rank 4, alpha 1, on 1 module, for sd15.ckpt" in inspect(tmp_path / "k.safetensors").stdout


def test_the_adapters_of_loralib_candle_and_lycoris(tmp_path):
    layers = {"qkv": loralib.MergedLinear(8, 24, r=2, enable_lora=[True] * 3), "image": loralib.Conv2d(4, 4, 3, r=2)}
    saved = save(tmp_path / "l.pt", torch.nn.ModuleDict(layers).state_dict())
    assert "LoRA, rank 2, alpha not recorded, on 2 modules" in inspect(saved).stdout
    save_file(factors("lora", 3, "a0.weight", "b0.weight"), tmp_path / "c.safetensors")
    assert "LoRA, rank 3, alpha not recorded, on 1 module" in inspect(tmp_path / "c.safetensors").stdout
    alphas = {"lycoris_q.alpha": torch.tensor(0.5, dtype=torch.bfloat16), "lycoris_v.alpha": torch.tensor(8)}
    save_file(factors("lycoris_q", 4, "lora_down.weight", "lora_up.weight") | alphas, tmp_path / "k.safetensors")
    assert "LoRA, rank 4, alpha 0.5 and 8" in inspect(tmp_path / "k.safetensors").stdout


def test_no_weights_are_read(tmp_path, monkeypatch):
    path, sizes = save(tmp_path / "m.pt", {"w": torch.ones(1000, 1000)}), []
    monkeypatch.setattr(Storage, "count_read", lambda _, size: sizes.append(size))
    assert "1,000,000 parameters" in inspect(path).stdout
    assert 0 < sum(sizes) < 10_000


def test_a_refusal_names_the_way_out(tmp_path):
    path = save(tmp_path / "m.pt", {"model": {"a": torch.ones(2)}, "ema": {"b": torch.ones(2)}})
    result = inspect(path, "--json")
    assert (result.exit_code, json.loads(result.stdout)["error"]["code"]) == (1, "ambiguous_input")
    assert list(json.loads(inspect(path, "--key", "ema", "--json").stdout)["tensors"]) == ["b"]

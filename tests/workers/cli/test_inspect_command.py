import json

import torch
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

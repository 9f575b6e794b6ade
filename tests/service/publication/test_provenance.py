"""What a published model says of where it came from."""

import json
import shutil

import torch

from ckptforge_workers import convert
from tests.support.checks import EXAMPLE, contents, save_model


def test_no_published_file_holds_a_local_path(tmp_path):
    home = tmp_path / "jo doe"
    base = save_model(home / "base", {"layer.weight": torch.ones(2, 2)})
    factors = {f"base_model.model.layer.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    adapter = save_model(home / "run/checkpoint-5", factors)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": f"{home}/models/other"}
    (home / "lora.json").write_text(json.dumps(config))
    step = {"op": "merge_lora", "adapter": adapter, "adapter_config": home / "lora.json"}
    manifest = convert({"source": base, "steps": [step], "output": home / "out"})
    assert [name for name, data in contents(home / "out").items() if b"jo doe" in data] == []
    read = {"base/model.safetensors", "checkpoint-5/model.safetensors", "lora.json"}
    assert {file.uri for file in manifest.sources} == read
    assert (manifest.recipe["source"]["uri"], manifest.lineage[0].adapter) == ("base", "checkpoint-5")
    assert [warning for warning in manifest.warnings if "trained on other" in warning]


def test_a_bucket_is_named_but_not_a_staged_copy_in_it(bucket, tmp_path):
    kept = bucket.upload(EXAMPLE, "runs/exp7")
    assert convert({"source": kept, "output": tmp_path / "a"}).recipe["source"]["uri"] == kept
    staged = bucket.upload(EXAMPLE, "_ckptforge_staged/1/exp7")
    assert convert({"source": staged, "output": tmp_path / "b"}).recipe["source"]["uri"] == "exp7"
    assert bucket.key not in (tmp_path / "b/ckptforge.json").read_text()


def test_files_beside_a_source_go_by_their_own_names(tmp_path):
    run = shutil.copytree(EXAMPLE, tmp_path / "jo")
    manifest = convert({"source": run / "global_step3", "output": tmp_path / "out"})
    assert {file.uri.partition("/")[0] for file in manifest.sources} >= {"global_step3", "config.json"}
    assert str(tmp_path) not in manifest.model_dump_json()

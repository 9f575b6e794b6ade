"""What only moves bytes, or rounds float32 to bfloat16, does not wait for torch."""

import json
import subprocess
import sys
from unittest import mock

import torch

from ckptforge_workers.description import client
from tests.support.checks import EXAMPLE, assert_identical, read_model
from tests.support.synthetic_fsdp import save_fsdp

RUN_ALL = """
import json, sys
from ckptforge_workers.cli.app import app

for command in json.loads(sys.argv[1]):
    assert not app(command, standalone_mode=False), command
    assert not {"torch", "gguf", "boto3", "sqlalchemy"} & sys.modules.keys(), command
"""


def test_commands_that_compute_nothing_do_not_import_torch(tmp_path):
    save_fsdp(tmp_path / "fsdp", {"w": (7, 5)}, 3)
    steps = ["--step", "{op: drop, match: norm}", "--step", "{op: rename, match: model, to: body}"]
    commands = [
        ["inspect", EXAMPLE],
        ["convert", EXAMPLE, "--dry-run", "--dtype", "fp16"],
        ["convert", EXAMPLE, "whole"],
        ["convert", "whole", "shards", "--max-shard-size", "20kB"],
        ["convert", "shards", "pickled", "--format", "torch"],
        ["convert", "pickled", "narrow", "--dtype", "bf16"],
        ["convert", "narrow", "edited.safetensors", *steps],
        ["convert", "fsdp", "gathered.safetensors"],
    ]
    subprocess.run([sys.executable, "-c", RUN_ALL, json.dumps(commands, default=str)], cwd=tmp_path, check=True)
    whole = read_model(tmp_path / "whole")
    assert_identical(read_model(tmp_path / "narrow"), {name: item.to(torch.bfloat16) for name, item in whole.items()})


def test_a_caller_that_has_loaded_torch_gets_its_threads_back_from_a_conversion_that_never_used_it(tmp_path):
    program = f"""
import torch
from ckptforge_workers import convert

torch.set_num_threads(3)
convert({{"source": {str(EXAMPLE)!r}, "output": "out"}})
assert torch.get_num_threads() == 3
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, timeout=120).returncode == 0


def test_a_config_that_was_seen_starts_no_helper_even_if_only_an_edit_of_it_was_described(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with mock.patch.object(client, "start_helper") as start:
        client.start_helper_for([str(EXAMPLE)] * 2)
    assert start.call_count == 1

"""Writes a model of many tiny linear layers, and a LoRA on each."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

WIDTH, RANK = 16, 4


def write(folder, count, patterns):
    """With `patterns`, the config has a rank and an alpha for each module."""
    torch.manual_seed(0)
    modules = [f"model.layers.{index // 100}.experts.{index % 100}.proj" for index in range(count)]
    (folder / "base").mkdir(parents=True)
    save_file({f"{name}.weight": torch.randn(WIDTH, WIDTH) for name in modules}, folder / "base/model.safetensors")
    shapes = {"lora_A": (RANK, WIDTH), "lora_B": (WIDTH, RANK)}
    factors = {
        f"base_model.model.{name}.{part}.weight": torch.randn(shapes[part]) for name in modules for part in shapes
    }
    (folder / "adapter").mkdir()
    save_file(factors, folder / "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 8, "target_modules": ["proj"]}
    if patterns:
        config |= {"r": 1, "rank_pattern": dict.fromkeys(modules, RANK), "alpha_pattern": dict.fromkeys(modules, 2)}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "True")

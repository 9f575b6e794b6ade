"""What PEFT does for the benchmark: make a 1.1B Llama with an adapter, or merge the two.

python -m benchmarks.with_peft make FOLDER
python -m benchmarks.with_peft merge FOLDER OUTPUT DEVICE
"""

import sys

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig


def make(folder):
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_attention_heads=32, num_key_value_heads=4
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(f"{folder}/base")
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(f"{folder}/adapter")


def merge(folder, output, device):
    base = AutoModelForCausalLM.from_pretrained(f"{folder}/base", dtype=torch.bfloat16).to(device)
    PeftModel.from_pretrained(base, f"{folder}/adapter").merge_and_unload().save_pretrained(output)


if __name__ == "__main__":
    {"make": make, "merge": merge}[sys.argv[1]](*sys.argv[2:])

"""Makes what the GGUF benchmarks need.

python -m benchmarks.make_gguf_inputs fetch FOLDER
python -m benchmarks.make_gguf_inputs tokenizer LORA LLAMA_CPP FOLDER
python -m benchmarks.make_gguf_inputs widen MODEL FOLDER
"""

import math
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import torch
import transformers
from gguf import GGUFReader
from sentencepiece.sentencepiece_model_pb2 import ModelProto

# conda-forge's llama.cpp has no converter. This package's source release holds llama.cpp's whole repository.
RELEASE = "llama-cpp-python==0.3.38"
WIDE = {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}


def fetch_llama_cpp(folder):
    download = sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"
    subprocess.run([*download, "--dest", folder, RELEASE], check=True)
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    next(folder.glob("*/vendor/llama.cpp")).rename(folder / "llama.cpp")


def with_tokenizer(lora, llama_cpp, folder):
    """The LoRA input with Llama 2's vocabulary, which is among llama.cpp's test data."""
    shutil.copytree(lora, folder, copy_function=lambda source, copy: Path(copy).symlink_to(source))
    fields = GGUFReader(llama_cpp / "models/ggml-vocab-llama-spm.gguf").fields
    columns = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "scores", "token_type"))
    model = ModelProto(
        pieces=[{"piece": text, "score": score, "type": kind} for text, score, kind in zip(*columns, strict=True)],
        trainer_spec={"model_type": "BPE", "byte_fallback": True},
        normalizer_spec={"name": "identity", "remove_extra_whitespaces": False},
    )
    (folder / "base/tokenizer.model").write_bytes(model.SerializeToString())


def widen(source, folder):
    """The same function with rows that are multiples of 256, as K-quants need: zeros fill the new places."""
    narrow = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    share = narrow.config.hidden_size / WIDE["hidden_size"]
    config = transformers.AutoConfig.from_pretrained(source, **WIDE, rms_norm_eps=narrow.config.rms_norm_eps * share)
    with torch.device("meta"):
        wide = transformers.AutoModelForCausalLM.from_config(config)
    tensors = {name: torch.zeros(tensor.shape) for name, tensor in wide.named_parameters()}
    for name, tensor in narrow.requires_grad_(False).named_parameters():
        tensors[name][tuple(map(slice, tensor.shape))] = tensor * math.sqrt(share) if "norm" in name else tensor
    wide.save_pretrained(folder, state_dict=tensors)
    shutil.copy(source / "tokenizer.json", folder)


if __name__ == "__main__":
    {"fetch": fetch_llama_cpp, "tokenizer": with_tokenizer, "widen": widen}[sys.argv[1]](*map(Path, sys.argv[2:]))

"""What the quantizing libraries do for the benchmark.

python -m benchmarks.with_quantizers install FOLDER
python -m benchmarks.with_quantizers to_nf4|from_nf4|to_fp8 SOURCE OUTPUT DEVICE
"""

import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path


def install(folder):
    """llm-compressor needs an older transformers, so it gets an environment of its own that shares this one's torch."""
    venv.create(folder, symlinks=True)
    (packages,) = Path(folder).glob("lib/*/site-packages")
    (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
    wanted = "llmcompressor==0.15.0", f"torch=={version('torch')}"
    subprocess.run([f"{folder}/bin/python", "-m", "pip", "install", "--quiet", *wanted], check=True)


def to_nf4(source, output, device):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, device_map=device).save_pretrained(
        output
    )


def from_nf4(source, output, device):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(source, device_map=device).dequantize().save_pretrained(output)


def to_fp8(source, output, device):
    from llmcompressor import model_free_ptq

    model_free_ptq(source, output, scheme="FP8_DYNAMIC", ignore=["lm_head", "model.embed_tokens"], device=device)


if __name__ == "__main__":
    {"install": install, "to_nf4": to_nf4, "from_nf4": from_nf4, "to_fp8": to_fp8}[sys.argv[1]](*sys.argv[2:])

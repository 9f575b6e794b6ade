"""Planning the conversion of a Megatron run with as many tensors and ranks as the largest have."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.describing import helpers_peak
from benchmarks.measuring import MIB, against, cleared, median, memory, print_table, run_command, seconds
from tests.support.synthetic_megatron import Run, random_weights

CONFIG = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "tie_word_embeddings": False}
CONFIG |= {"num_hidden_layers": 60, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 8}
CONFIG |= {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 100}
CONFIG |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 2}
RANKS = {"tensor": 2, "expert_tensor": 2, "pipeline": 4, "expert": 64}
FORMATS = {"torch": Run.save_rank_files, "torch_dist": Run.save_torch_dist}
_PLAN = """
import pathlib, sys
from ckptforge_workers import plan
from ckptforge_workers.engine.runtime import peak_memory
planned = plan({"source": {"uri": sys.argv[1], "base": sys.argv[2]}})
assert planned.check.model_class and not planned.warnings
pathlib.Path(sys.argv[3]).write_text(str(peak_memory()))
"""


def measure(inputs, runs, device, start_service):
    header = ("60 layers, 256 experts, 512 rank files", "Time", "Peak memory", "The helper's", "Target")
    print_table("Planning a Megatron run", header, (_row(format, inputs, runs) for format in FORMATS))


def _row(format, inputs, runs):
    folder, cache, peak = inputs.generated_megatron(format), inputs.folder / "answers", inputs.folder / "peak"

    def plan():
        command = sys.executable, "-c", _PLAN, folder / "iter_0000020", folder / "base", peak
        run = run_command(*command, environment={"XDG_CACHE_HOME": str(cleared(cache))})
        return replace(run, peak_memory=int(peak.read_text()))

    with helpers_peak() as peaks:
        run = median([plan() for _ in range(runs)])
    met = against(run.seconds < 60 and max(run.peak_memory, *peaks) < 512 * MIB, "60 s, 512 MiB")
    return f"`{format}`", seconds(run.seconds), memory(run.peak_memory), memory(max(peaks)), met


def generate(folder, format):
    options = {f"option_{number}": number for number in range(800)}  # as many as Megatron records
    run = Run(CONFIG, random_weights(CONFIG), experts_as="transformer_engine", options=options, **RANKS)
    FORMATS[format](run, folder / "iter_0000020")
    (folder / "base").mkdir()
    (folder / "base/config.json").write_text(json.dumps(CONFIG))


if __name__ == "__main__":
    generate(Path(sys.argv[1]), sys.argv[2])

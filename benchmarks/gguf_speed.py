"""A LoRA merge to q8_0, against PEFT and then llama.cpp's converter."""

import json
import shutil
import sys
from dataclasses import replace

from gguf import GGUFReader, dequantize
from numpy.linalg import norm

from benchmarks.measuring import Run, cleared, median, print_table, run_command, run_job, size_of
from benchmarks.peers import HEADER, rows
from tests.support.checks import CKPTFORGE


def require_agreement(ours, theirs):
    """PEFT rounds to bfloat16 on the way, so some codes differ by one."""
    ours, theirs = ({tensor.name: tensor for tensor in GGUFReader(path).tensors} for path in (ours, theirs))
    assert {name: item.tensor_type for name, item in ours.items()} == {n: t.tensor_type for n, t in theirs.items()}
    for name in ours:
        got, want = (dequantize(item.data[:256], item.tensor_type) for item in (ours[name], theirs[name]))
        assert norm(got - want) < 0.01 * norm(want), name


def measure(inputs, runs, device, start_service):
    llama_cpp, lora = inputs.llama_cpp_source(), inputs.lora_with_tokenizer()
    with start_service() as service:
        theirs, ours, recipe_file = (service.folder / name for name in ("theirs", "ours", "recipe.json"))
        recipe = {"source": str(lora / "base"), "steps": [{"op": "merge_lora", "adapter": str(lora / "adapter")}]}
        recipe["output"] = {"uri": str(ours), "format": "gguf", "quantization": "q8_0"}
        recipe_file.write_text(json.dumps(recipe))

        def peer():
            merged = cleared(theirs) / "merged"
            first = run_command(sys.executable, "-m", "benchmarks.with_peft", "merge", lora, merged, device)
            shutil.copy(lora / "base/tokenizer.model", merged)
            options = "--outtype", "q8_0", "--outfile", theirs / "model.gguf"
            second = run_command(sys.executable, llama_cpp / "convert_hf_to_gguf.py", merged, *options)
            return Run(first.seconds + second.seconds, max(first.peak_memory, second.peak_memory), 0)

        def command():
            cleared(ours)
            run = run_command(CKPTFORGE, "convert", "--recipe", recipe_file, "--device", device)
            return replace(run, peak_memory=json.loads((ours / "ckptforge.json").read_text())["stats"]["peak_memory"])

        def job():
            cleared(ours)
            return run_job(service, recipe)

        job()  # warms the page cache
        medians = map(median, zip(*((peer(), command(), job()) for _ in range(runs)), strict=True))
        name, peer_name = "LoRA r=16 on all linears, 1.1B, to q8_0", "PEFT, then `convert_hf_to_gguf.py`"
        table = list(rows(name, peer_name, 4, *medians, size_of(theirs / "merged")))
        require_agreement(ours / "model.gguf", theirs / "model.gguf")
    read = HEADER.index("Read")  # which takes runs with a cold cache
    header, *table = (row[:read] + row[read + 1 :] for row in (HEADER, *table))
    print_table("To GGUF", header, table)

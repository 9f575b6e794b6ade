"""A LoRA merge to q8_0, against PEFT and then llama.cpp's converter."""

import shutil
import sys

from gguf import GGUFReader, dequantize
from numpy.linalg import norm

from benchmarks import floors
from benchmarks.measuring import Run, cleared, print_table, run_command, size_of
from benchmarks.peers import HEADER, Race, Work, rows


def require_agreement(ours, theirs):
    """PEFT rounds to bfloat16 on the way, so some codes differ by one."""
    ours, theirs = ({tensor.name: tensor for tensor in GGUFReader(path).tensors} for path in (ours, theirs))
    assert {name: item.tensor_type for name, item in ours.items()} == {n: t.tensor_type for n, t in theirs.items()}
    for name in ours:
        got, want = (dequantize(item.data[:256], item.tensor_type) for item in (ours[name], theirs[name]))
        assert norm(got - want) < 0.01 * norm(want), name


class GgufRace(Race):
    def __init__(self, inputs, service, device):
        self._llama_cpp, lora = inputs.llama_cpp_source(), inputs.lora_with_tokenizer()
        recipe = {"source": str(lora / "base"), "steps": [{"op": "merge_lora", "adapter": str(lora / "adapter")}]}
        recipe["output"] = {"format": "gguf", "quantization": "q8_0"}
        name, peer_name = "LoRA r=16 on all linears, 1.1B, to q8_0", "PEFT, then `convert_hf_to_gguf.py`"
        super().__init__(Work(name, lora, recipe, peer_name, (), 4, arithmetic=floors.merging_to_q8_0), service, device)

    def peer(self):
        lora, merged = self.work.folder, cleared(self.theirs) / "merged"
        first = run_command(sys.executable, "-m", "benchmarks.with_peft", "merge", lora, merged, self._device)
        shutil.copy(lora / "base/tokenizer.model", merged)
        options = "--outtype", "q8_0", "--outfile", self.theirs / "model.gguf"
        second = run_command(sys.executable, self._llama_cpp / "convert_hf_to_gguf.py", merged, *options)
        return Run(first.seconds + second.seconds, max(first.peak_memory, second.peak_memory), 0)


def measure(inputs, runs, device, start_service):
    with start_service() as service:
        race = GgufRace(inputs, service, device)
        race.job()  # warms the page cache
        *medians, floor = race.in_turn(runs)
        work, scratch = race.work, size_of(race.theirs / "merged")
        table = list(rows(work.name, work.peer_name, work.target, *medians, scratch, floor))
        require_agreement(race.ours / "model.gguf", race.theirs / "model.gguf")
    read = HEADER.index("Read")  # which takes runs with a cold cache
    header, *table = (row[:read] + row[read + 1 :] for row in (HEADER, *table))
    print_table("To GGUF", header, table)

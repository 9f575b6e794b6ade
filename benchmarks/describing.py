"""What it costs to ask transformers about a model."""

import json
import math
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import psutil
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.measuring import MIB, against, cleared, median, memory, print_table, run_command, seconds
from tests.support.checks import CKPTFORGE, EXAMPLE

# DeepSeek-V3's layers and experts, narrow enough to write quickly.
NARROW = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 16}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16}


def measure(inputs, runs, device, start_service):
    cache, output = inputs.folder / "answers", inputs.folder / "described"
    many, count = _many_tensors(inputs.folder / "many-tensors")

    def convert(source, seen):
        if not seen:
            cleared(cache)
        run = run_command(CKPTFORGE, "convert", source, cleared(output), environment={"XDG_CACHE_HOME": str(cache)})
        # The kernel's figure for a child is never below that of this process, which has loaded transformers.
        return replace(run, peak_memory=json.loads((output / "ckptforge.json").read_text())["stats"]["peak_memory"])

    table = []
    for name, source in (("The tiny example", EXAMPLE), (f"DeepSeek-V3's {count:,} tensors, narrowed", many)):
        with helpers_peak() as peaks:
            new = median([convert(source, False) for _ in range(runs)])
        known = median([convert(source, True) for _ in range(runs)])
        met = against(max(new.peak_memory, *peaks) < 512 * MIB, "512 MiB")
        table.append(
            (name, seconds(new.seconds), seconds(known.seconds), memory(new.peak_memory), memory(max(peaks)), met)
        )
    header = ("`ckptforge convert`", "A new config", "A known config", "The command's peak", "The helper's", "Target")
    print_table("Describing a model", header, table)


def _many_tensors(folder):
    """Zeros, as a sparse file."""
    config = transformers.DeepseekV3Config(**NARROW, architectures=["DeepseekV3ForCausalLM"])
    with torch.device("meta"):
        model = transformers.DeepseekV3ForCausalLM(config)
    header, end = {}, 0
    for name, tensor in revert_weight_conversion(model, model.state_dict()).items():
        start, end = end, end + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    config.save_pretrained(folder)
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder, len(header)


@contextmanager
def helpers_peak():
    peaks, done = [0], threading.Event()

    def watch():
        while not done.is_set():
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if "ckptforge_workers.description.helper" in child.cmdline():
                        peaks.append(child.memory_info().rss)
            time.sleep(0.05)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()

"""Work that computes, on the chosen device against the CPU. It needs no network and no other tool."""

import json
import sys

from benchmarks.measuring import cleared, median, memory, print_table, run_command, run_convert, run_job, seconds
from tests.support.checks import CKPTFORGE

# A GPU adds in another order and may divide by multiplying, so a rare value gets its dtype's next step.
ONE_BF16_STEP, ONE_FP8_STEP = ("--rtol", 2**-7, "--atol", 1e-4), ("--rtol", 2**-3, "--atol", 2**-9)


def measure(inputs, runs, device, start_service):
    lora, nf4 = inputs.lora(), inputs.own_nf4()
    works = {
        "LoRA r=16 on all linears": (
            lora / "base",
            {"op": "merge_lora", "adapter": str(lora / "adapter")},
            ONE_BF16_STEP,
        ),
        "NF4 to bf16": (nf4, {"op": "dequantize"}, ()),
        "bf16 to FP8": (lora / "base", {"op": "quantize", "scheme": "fp8_dynamic"}, ONE_FP8_STEP),
    }
    header = ("1.1B", "The command on the CPU", f"On {device}", f"The service on {device}", "Its peak memory")
    with start_service() as service:
        table = ((name, *_figures(service, runs, device, *work)) for name, work in works.items())
        print_table("By device", header, table)


def _figures(service, runs, device, source, step, tolerance):
    def recipe(name):
        return {"source": str(source), "steps": [step], "output": {"uri": str(cleared(service.folder / name))}}

    on_cpu = median([run_convert(recipe("cpu"), "cpu") for _ in range(runs)])
    by_command = median([run_convert(recipe("device"), device) for _ in range(runs)])
    by_service = median([run_job(service, recipe("device")) for _ in range(runs)])
    used = json.loads((service.folder / "device/ckptforge.json").read_text())["stats"]["device"]
    if not used.startswith(device):
        sys.exit(f"The job ran on {used}, not on {device}.")
    run_command(CKPTFORGE, "diff", service.folder / "cpu", service.folder / "device", *tolerance)
    return *(seconds(run.seconds) for run in (on_cpu, by_command, by_service)), memory(by_service.peak_memory)

"""Memory and time as a checkpoint grows tenfold in each direction."""

import json
import subprocess
import sys

from benchmarks.measuring import MIB, Run, against, cleared, median, memory, print_table, run_job, seconds
from tests.support.servers import ROOT

# Ranks, tensors and parameters.
SHAPES = {
    "Baseline": (16, 300, 10**8),
    "10x the tensor size": (16, 300, 10**9),
    "10x the tensor count": (16, 3000, 10**9),
    "10x the ranks, with 10x the tensor size": (160, 300, 10**9),
    "10x the ranks, same bytes": (160, 300, 10**8),
}


def measure(inputs, runs, device, start_service):
    header = ("ZeRO-3 to bf16", "Ranks", "Tensors", "Parameters", "Time", "Per GB read", "Peak memory", "Target")
    with start_service() as service:
        print_table("As checkpoints grow", header, (_row(name, inputs, service, runs) for name in SHAPES))
    header = ("Work", "CPU time", "Growth", "Peak memory", "Target")
    print_table("The cost of each tensor", header, _small_rows(inputs, runs))


def _row(name, inputs, service, runs):
    ranks, tensors, parameters = SHAPES[name]
    source, output = inputs.generated_zero3(ranks, tensors, parameters), service.folder / "out"
    results = []
    for _ in range(runs + 1):  # the first only warms the page cache
        results.append(run_job(service, {"source": str(source), "output": {"uri": str(output), "dtype": "bf16"}}))
        cleared(output)
    cleared(source)  # these are large, and quick to make again
    run = median(results[1:])
    times = seconds(run.seconds), seconds(run.seconds * 1e9 / run.bytes_read)
    return name, ranks, f"{tensors:,}", f"{parameters // 10**6:,}M", *times, *_peak(run)


def _peak(run):
    return memory(run.peak_memory), against(run.peak_memory < 512 * MIB, "512 MiB")


def _small_rows(inputs, runs):
    """Work whose cost is in the number of tensors, not in their bytes."""

    def timed(recipe, runs, **output):
        recipe["output"] = {"uri": str(cleared(inputs.folder / "small-out")), **output}
        command = [sys.executable, "-m", "benchmarks.cpu_time", json.dumps(recipe), str(runs)]
        return Run(*json.loads(subprocess.check_output(command, cwd=ROOT)))

    def zero3(ranks):
        return timed({"source": str(inputs.generated_zero3(ranks, 1000, 4 * 10**6))}, 5 * runs, dtype="bf16")

    def lora(modules, runs, patterns=False):
        folder = inputs.generated_lora(modules, patterns)
        step = {"op": "merge_lora", "adapter": str(folder / "adapter")}
        return timed({"source": str(folder / "base"), "steps": [step]}, runs)

    def row(name, run, growth=""):
        return name, seconds(run.seconds), growth, *_peak(run)

    yield row("1,000 small ZeRO-3 tensors on 64 ranks", few := zero3(64))
    growth = (many := zero3(640)).seconds / few.seconds
    yield row("The same on 640 ranks", many, against(growth <= 4, f"{growth:.1f}x, of at most 4x"))
    yield row("LoRA on 2,000 modules", plain := lora(2000, runs))
    keyed = lora(2000, runs, patterns=True)
    yield row("The same, with a rank and an alpha for each", keyed, f"{keyed.seconds / plain.seconds:.1f}x")
    yield row("LoRA on 100,000 modules, one run", lora(100_000, 1))

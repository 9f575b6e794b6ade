"""Memory and time as a checkpoint grows tenfold in each direction."""

from benchmarks.measuring import MIB, against, cleared, median, memory, print_table, run_job, seconds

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
    peak = memory(run.peak_memory), against(run.peak_memory < 512 * MIB, "512 MiB")
    return name, ranks, f"{tensors:,}", f"{parameters // 10**6:,}M", *times, *peak

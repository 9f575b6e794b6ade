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
# Work whose cost is in the number of tensors, not in their bytes.
FEW_RANKS, SMALL_TENSORS, THEIR_PARAMETERS = 64, 1000, 4 * 10**6
PATTERNED_MODULES, MANY_MODULES = 2000, 100_000


def measure(inputs, runs, device, start_service):
    header = ("ZeRO-3 to bf16", "Ranks", "Tensors", "Parameters", "Time", "Per GB read", "Peak memory", "Target")
    with start_service() as service:
        print_table("As checkpoints grow", header, (_row(name, inputs, service, runs) for name in SHAPES))
        print_table(
            "The cost of each tensor",
            ("Work", "Time", "Growth", "Peak memory", "Target"),
            _small_rows(inputs, service, runs),
        )


def _timed(service, recipe, runs, **output):
    folder, results = service.folder / "out", []
    for _ in range(runs + 1):  # the first only warms the page cache
        results.append(run_job(service, recipe | {"output": {"uri": str(folder), **output}}))
        cleared(folder)
    return median(results[1:])


def _peak(run):
    return memory(run.peak_memory), against(run.peak_memory < 512 * MIB, "512 MiB")


def _zero3(inputs, service, runs, *shape):
    source = inputs.generated_zero3(*shape)
    run = _timed(service, {"source": str(source)}, runs, dtype="bf16")
    cleared(source)  # these are large, and quick to make again
    return run


def _lora(inputs, modules, patterns):
    folder = inputs.generated_lora(modules, patterns)
    return {"source": str(folder / "base"), "steps": [{"op": "merge_lora", "adapter": str(folder / "adapter")}]}


def _row(name, inputs, service, runs):
    ranks, tensors, parameters = SHAPES[name]
    run = _zero3(inputs, service, runs, ranks, tensors, parameters)
    times = seconds(run.seconds), seconds(run.seconds * 1e9 / run.bytes_read)
    return name, ranks, f"{tensors:,}", f"{parameters // 10**6:,}M", *times, *_peak(run)


def _small_rows(inputs, service, runs):
    few, many = (_zero3(inputs, service, runs, n, SMALL_TENSORS, THEIR_PARAMETERS) for n in (FEW_RANKS, 10 * FEW_RANKS))
    growth = many.seconds / few.seconds
    yield f"{SMALL_TENSORS:,} small ZeRO-3 tensors on {FEW_RANKS} ranks", seconds(few.seconds), "", *_peak(few)
    yield (
        f"The same on {10 * FEW_RANKS} ranks",
        seconds(many.seconds),
        against(growth <= 4, f"{growth:.1f}x, of at most 4x"),
        *_peak(many),
    )
    plain, keyed = (_timed(service, _lora(inputs, PATTERNED_MODULES, patterns), runs) for patterns in (False, True))
    yield f"LoRA on {PATTERNED_MODULES:,} modules", seconds(plain.seconds), "", *_peak(plain)
    yield (
        "The same, with a rank and an alpha for each",
        seconds(keyed.seconds),
        f"{keyed.seconds / plain.seconds:.1f}x",
        *_peak(keyed),
    )
    once = run_job(service, _lora(inputs, MANY_MODULES, False) | {"output": {"uri": str(service.folder / "out")}})
    yield f"LoRA on {MANY_MODULES:,} modules, one run", seconds(once.seconds), "", *_peak(once)

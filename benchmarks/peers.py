"""ckptforge against the installed tools, on a local disk."""

import json
import os
import shutil
import sys
import time
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.measuring import (
    against,
    cleared,
    evict,
    gigabytes,
    median,
    memory,
    print_table,
    run_command,
    run_job,
    seconds,
)
from tests.support.checks import CKPTFORGE

HEADER = ("Work", "Run by", "Time", "Speed-up", "Peak memory", "Read", "Scratch", "Target")


@dataclass(frozen=True)
class Work:
    name: str
    folder: Path
    recipe: dict
    peer_name: str
    peer_command: tuple  # OUTPUT stands for where it writes
    target: float
    tolerance: tuple = ()
    same_config: bool = True


def deepspeed_script(inputs, name):
    """Run from a copy, as DeepSpeed puts one in each checkpoint: its own folder would hide the standard library."""
    for script in Path(find_spec("deepspeed").origin).parent.glob("utils/zero_to_*.py"):
        shutil.copy(script, inputs.folder)
    return sys.executable, inputs.folder / name


def works(inputs, device):
    zero3, zero2, lora = inputs.zero3(), inputs.zero2(), inputs.lora()
    to_fp32 = deepspeed_script(inputs, "zero_to_fp32.py")
    command = (*to_fp32, zero3, "OUTPUT", "--safe_serialization")
    yield Work("ZeRO-3, 500M, 4 ranks, to fp32", zero3, {"source": str(zero3)}, "`zero_to_fp32.py`", command, 2.5)
    recipe = {"source": str(zero3), "output": {"dtype": "bf16"}}
    command = (*deepspeed_script(inputs, "zero_to_torch.py"), zero3, "OUTPUT", "--dtype", "bf16")
    yield Work("The same, to bf16", zero3, recipe, "`zero_to_torch.py`", command, 2.2)
    command = (*to_fp32, zero2, "OUTPUT")
    yield Work("ZeRO-2, 400M, 2 ranks, to fp32", zero2, {"source": str(zero2)}, "`zero_to_fp32.py`", command, 3.5)
    recipe = {"source": str(lora / "base"), "steps": [{"op": "merge_lora", "adapter": str(lora / "adapter")}]}
    command = (sys.executable, "-m", "benchmarks.with_peft", "merge", lora, "OUTPUT", device)
    one_bf16_step = ("--rtol", 2**-7, "--atol", 1e-4)  # the two add in different orders, so a rounding may differ
    yield Work("LoRA r=16 on all linears, 1.1B, bf16", lora, recipe, "PEFT", command, 4, one_bf16_step)


def compare(work, service, runs, device):
    theirs, ours, recipe_file = (service.folder / name for name in ("theirs", "ours", "recipe.json"))
    recipe = {**work.recipe, "output": {**work.recipe.get("output", {}), "uri": str(ours)}}
    recipe_file.write_text(json.dumps(recipe))

    def peer():
        run = run_command(*(cleared(theirs) if word == "OUTPUT" else word for word in work.peer_command))
        started = time.perf_counter()
        os.sync()
        return replace(run, unsynced_seconds=time.perf_counter() - started)

    def one_shot():
        cleared(ours)
        return run_command(CKPTFORGE, "convert", "--recipe", recipe_file, "--device", device)

    def job():
        cleared(ours)
        return run_job(service, recipe)

    # One cold run of each shows what it reads from the disk, and leaves the page cache warm for the timed ones.
    cold = []
    for run in (one_shot, peer):
        evict(work.folder)
        cold.append(run().bytes_read)
    by_peer, by_command, by_service = map(median, zip(*((peer(), one_shot(), job()) for _ in range(runs)), strict=True))
    for folder in () if work.same_config else (theirs, ours):
        (folder / "config.json").unlink()
    run_command(CKPTFORGE, "diff", theirs, ours, *work.tolerance)
    cleared(theirs), cleared(ours)
    by_peer, by_command = replace(by_peer, bytes_read=cold[1]), replace(by_command, bytes_read=cold[0])
    return rows(work.name, work.peer_name, work.target, by_peer, by_command, by_service)


def rows(name, peer_name, target, by_peer, by_command, by_service, scratch=0):
    def row(first, tool, run, scratch, goal):
        ratio = by_peer.seconds / run.seconds
        figures = memory(run.peak_memory), gigabytes(run.bytes_read), gigabytes(scratch)
        speed_up, verdict = (f"{ratio:.1f}x", against(ratio >= goal, f"{goal:g}x")) if goal else ("", "")
        sync = f", then {seconds(run.unsynced_seconds)} to sync" if run.unsynced_seconds > 0.2 else ""
        return first, tool, seconds(run.seconds) + sync, speed_up, *figures, verdict

    yield row(name, peer_name, by_peer, scratch, None)
    yield row("", "`ckptforge convert`", by_command, 0, 1)
    yield row("", "the service", by_service, 0, target)


def measure(inputs, runs, device, start_service):
    prepared = list(works(inputs, device))
    with start_service() as service:
        table = (row for work in prepared for row in compare(work, service, runs, device))
        print_table("From a disk to the same disk", HEADER, table)

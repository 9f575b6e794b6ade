"""ckptforge against the installed tools, on a local disk."""

import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import floors
from benchmarks.inputs import LINEAR_VALUES
from benchmarks.measuring import (
    against,
    cleared,
    evict,
    gigabytes,
    median,
    memory,
    print_table,
    run_command,
    run_convert,
    run_job,
    seconds,
)
from tests.support.checks import CKPTFORGE

HEADER = ("Work", "Run by", "Time", "Speed-up", "Over the floor", "Peak memory", "Read", "Scratch", "Target")
COMMAND_SPEED_UP, SERVICE_OVER_FLOOR, COPYING_COMMAND_OVER_FLOOR = 2.5, 1.2, 1.5
ROUNDED = {"arithmetic": floors.rounding, "values": 492 * 10**6}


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
    arithmetic: Callable | None = None  # one of those in `floors`
    values: int = LINEAR_VALUES  # that take it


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
    yield Work("The same, to bf16", zero3, recipe, "`zero_to_torch.py`", command, 2.2, **ROUNDED)
    command = (*to_fp32, zero2, "OUTPUT")
    yield Work("ZeRO-2, 400M, 2 ranks, to fp32", zero2, {"source": str(zero2)}, "`zero_to_fp32.py`", command, 3.5)
    recipe = {"source": str(lora / "base"), "steps": [{"op": "merge_lora", "adapter": str(lora / "adapter")}]}
    command = (sys.executable, "-m", "benchmarks.with_peft", "merge", lora, "OUTPUT", device)
    one_bf16_step = ("--rtol", 2**-7, "--atol", 1e-4)  # the two add in different orders, so a rounding may differ
    yield Work(
        "LoRA r=16 on all linears, 1.1B, bf16",
        lora,
        recipe,
        "PEFT",
        command,
        4,
        one_bf16_step,
        arithmetic=floors.merging,
    )


class Race:
    """One work's runs, each into a cleared folder."""

    def __init__(self, work, service, device):
        self.work, self._service, self._device = work, service, device
        self.theirs, self.ours = service.folder / "theirs", service.folder / "ours"
        self._recipe = {**work.recipe, "output": {**work.recipe.get("output", {}), "uri": str(self.ours)}}

    def peer(self):
        run = run_command(*(cleared(self.theirs) if word == "OUTPUT" else word for word in self.work.peer_command))
        started = time.perf_counter()
        os.sync()
        return replace(run, unsynced_seconds=time.perf_counter() - started)

    def command(self):
        cleared(self.ours)
        return run_convert(self._recipe, self._device)

    def job(self):
        cleared(self.ours)
        return run_job(self._service, self._recipe)

    def floor(self):
        return floors.floor_of(self.ours, self.work.arithmetic, self.work.values, self._device)

    def in_turn(self, runs):
        """The medians of the four."""
        *timed, least = zip(
            *((self.peer(), self.command(), self.job(), self.floor()) for _ in range(runs)), strict=True
        )
        return *map(median, timed), floors.Floor(*map(statistics.median, zip(*least, strict=True)))


def compare(work, service, runs, device):
    race = Race(work, service, device)
    # One cold run of each shows what it reads from the disk, and leaves the page cache warm for the timed ones.
    cold = []
    for run in (race.command, race.peer):
        evict(work.folder)
        cold.append(run().bytes_read)
    by_peer, by_command, by_service, floor = race.in_turn(runs)
    for folder in () if work.same_config else (race.theirs, race.ours):
        (folder / "config.json").unlink()
    run_command(CKPTFORGE, "diff", race.theirs, race.ours, *work.tolerance)
    cleared(race.theirs), cleared(race.ours)
    by_peer, by_command = replace(by_peer, bytes_read=cold[1]), replace(by_command, bytes_read=cold[0])
    return rows(work.name, work.peer_name, work.target, by_peer, by_command, by_service, floor=floor)


def rows(name, peer_name, target, by_peer, by_command, by_service, scratch=0, floor=None):
    def ours(tool, run, speed_up, most_over):
        ratio, over = by_peer.seconds / run.seconds, run.seconds / max(floor) if floor else None
        verdicts = [against(ratio >= speed_up, f"{speed_up:g}x")]
        verdicts += [against(over <= most_over, f"{most_over:g}x the floor")] if floor and most_over else []
        ratios = f"{ratio:.1f}x", f"{over:.2f}x" if floor else ""
        return "", tool, seconds(run.seconds), *ratios, *costs(run, 0), "; ".join(verdicts)

    def costs(run, scratch):
        return memory(run.peak_memory), gigabytes(run.bytes_read), gigabytes(scratch)

    sync = f", then {seconds(by_peer.unsynced_seconds)} to sync" if by_peer.unsynced_seconds > 0.2 else ""
    yield name, peer_name, seconds(by_peer.seconds) + sync, "", "", *costs(by_peer, scratch), ""
    only_copies = floor and not floor.arithmetic
    yield ours("`ckptforge convert`", by_command, COMMAND_SPEED_UP, only_copies and COPYING_COMMAND_OVER_FLOOR)
    yield ours("the service", by_service, target, SERVICE_OVER_FLOOR)
    if floor:
        parts = ", ".join(f"{part} {seconds(value)}" for part, value in floor._asdict().items() if value)
        yield "", f"the floor ({parts})", seconds(max(floor)), *[""] * 6


def measure(inputs, runs, device, start_service):
    prepared = list(works(inputs, device))
    with start_service() as service:
        table = (row for work in prepared for row in compare(work, service, runs, device))
        print_table("From a disk to the same disk", HEADER, table)

"""Timing commands and jobs, and printing tables."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, fields, replace
from pathlib import Path

from benchmarks.inputs import QUIET
from tests.support.checks import CKPTFORGE
from tests.support.servers import ROOT

MIB = 2**20


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_memory: int
    bytes_read: int
    unsynced_seconds: float = 0  # what it took afterwards to get the output onto the disk


def median(runs):
    return Run(*(statistics.median(getattr(run, field.name) for run in runs) for field in fields(Run)))


def run_command(*command, environment=()):
    """`bytes_read` is what came from the disk, so it means something only after `evict`."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        variables = os.environ | QUIET | dict(environment)
        process = subprocess.Popen(list(map(str, command)), env=variables, cwd=ROOT, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read().decode()[-3000:]}")
    return Run(seconds, usage.ru_maxrss * 1024, usage.ru_inblock * 512)


def run_convert(recipe, device):
    """Into a local folder. The kernel's peak for a child is never below this process's, so the manifest's is taken."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(recipe, file)
        file.flush()
        run = run_command(CKPTFORGE, "convert", "--recipe", file.name, "--device", device)
    manifest = json.loads(Path(recipe["output"]["uri"], "ckptforge.json").read_text())
    return replace(run, peak_memory=manifest["stats"]["peak_memory"])


def run_job(service, recipe, **request):
    """From sending the request to hearing that the job has succeeded."""
    started = time.perf_counter()
    job = service.run(recipe, **request)
    seconds = time.perf_counter() - started
    if job["status"] != "succeeded":
        sys.exit(f"A job failed: {job['error']}")
    return Run(seconds, job["result"]["stats"]["peak_memory"], job["result"]["stats"]["bytes_read"])


def evict(folder):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cleared(folder):
    """No run may pay for writing back, or freeing, what the one before left."""
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()
    return folder


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def seconds(value):
    return f"{value:.1f} s" if value >= 1 else f"{value:.2f} s"


def memory(value):
    return f"{value / MIB:,.0f} MiB"


def gigabytes(value):
    return f"{value / 1e9:.2f} GB" if value else "none"


def against(met, target):
    return f"{target}: {'met' if met else '**missed**'}"


def print_table(title, header, rows):
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)

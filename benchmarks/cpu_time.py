"""Runs a recipe some times in this process, and prints the median CPU seconds, the peak memory and the bytes read."""

import json
import shutil
import statistics
import sys
import time

import torch  # noqa: F401 - loaded beforehand, as in a worker

from ckptforge_workers.engine.in_process import convert
from ckptforge_workers.steps.applying import load_steps

load_steps()
recipe, times = json.loads(sys.argv[1]), []
for _ in range(int(sys.argv[2])):
    started = time.process_time()
    stats = convert(recipe, device="cpu").stats
    times.append(time.process_time() - started)
    shutil.rmtree(recipe["output"]["uri"])
print(json.dumps([statistics.median(times), stats.peak_memory, stats.bytes_read]))

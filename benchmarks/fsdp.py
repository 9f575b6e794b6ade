"""FSDP's checkpoints: verl's rank files against verl's own merger, and the plan for a run on 640 ranks."""

import json
import subprocess
import sys

from benchmarks import peers
from benchmarks.describing import helpers_peak
from benchmarks.measuring import (
    MIB,
    against,
    cleared,
    median,
    memory,
    print_table,
    run_command,
    run_job,
    seconds,
    size_of,
)
from tests.support.buckets import Prefix
from tests.support.checks import CKPTFORGE
from tests.support.proxy import Proxy
from tests.support.servers import SeaweedFS

# verl's merger and what it imports, without the torch and transformers that are installed already.
VERL = ("verl==0.9.1", "ray==2.61.0", "tensordict==0.10.0", "omegaconf==2.4.0", "antlr4-python3-runtime==4.9.3")
VERL += ("cloudpickle==3.1.3", "orjson==3.13.0", "pyvers==0.2.3", "importlib_metadata==10.2.0", "zipp==4.1.2")


def against_verl(inputs, runs, device, start_service):
    work = verls_work(inputs)
    with start_service() as service:
        print_table("verl's rank files", peers.HEADER, peers.compare(work, service, runs, device))


def verls_work(inputs):
    actor = inputs.generated_fsdp("verl") / "global_step_10/actor"
    merger = ("env", f"PYTHONPATH={_installed_verl(inputs)}", sys.executable, "-m", "verl.model_merger", "merge")
    command = (*merger, "--backend", "fsdp", "--local_dir", actor, "--target_dir", "OUTPUT")
    recipe = {"source": str(actor), "output": {"dtype": "bf16"}}
    name = "verl's FSDP2, 500M, 4 ranks, to bf16"
    return peers.Work(name, actor, recipe, "`verl.model_merger`", command, 3, **peers.ROUNDED)


def _installed_verl(inputs):
    folder, draft = inputs.folder / "verl", inputs.folder / "verl.draft"
    if not folder.exists():
        install = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", cleared(draft)
        subprocess.run([*install, *VERL], check=True)
        draft.rename(folder)
    return folder


def from_a_bucket(inputs, runs, device, start_service):
    """These are counts, so one run will do."""
    folders = {"verl's rank files": "verl", "A distributed checkpoint, cut by columns": "columns"}
    with SeaweedFS() as store, Proxy(store.url) as proxy:
        uris = [Prefix(store.client).upload(inputs.generated_fsdp(kind), kind) for kind in folders.values()]
        with start_service(store.environment | {"AWS_ENDPOINT_URL": proxy.url}) as service:
            table = [(name, *_counted(uri, service, proxy)) for name, uri in zip(folders, uris, strict=True)]
    header = ("500M on 4 ranks, from a bucket", "Fetched, over the weights' bytes", "Requests", "Peak memory", "Target")
    print_table("FSDP's checkpoints through a counting proxy", header, table)


def _counted(uri, service, proxy):
    proxy.reset()
    output = cleared(service.folder / "out")
    run = run_job(service, {"source": uri, "output": str(output)})
    fetched = proxy.downloaded / size_of(output)
    met = against(fetched <= 1.05 and run.peak_memory < 512 * MIB, "1.05x, 512 MiB")
    return f"{fetched:.3f}x", proxy.requests.total(), memory(run.peak_memory), met


def at_scale(inputs, runs, device, start_service):
    folder, cache = inputs.generated_fsdp("scale"), inputs.folder / "answers"
    recipe = inputs.folder / "recipe.json"
    recipe.write_text(json.dumps({"source": str(folder)}))

    def plan():
        command = CKPTFORGE, "convert", "--recipe", recipe, "--dry-run"
        return run_command(*command, environment={"XDG_CACHE_HOME": str(cleared(cache))})

    with helpers_peak() as peaks:
        run = median([plan() for _ in range(runs)])
    met = against(run.seconds < 60 and max(run.peak_memory, *peaks) < 512 * MIB, "60 s, 512 MiB")
    figures = memory((folder / ".metadata").stat().st_size), seconds(run.seconds), memory(run.peak_memory)
    header = ("A 70B Llama", "`.metadata`", "Time", "Peak memory", "The helper's", "Target")
    row = ("640 ranks, 723 tensors, Adam's state", *figures, memory(max(peaks)), met)
    print_table("Planning an FSDP run", header, [row])

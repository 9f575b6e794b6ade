"""From bucket to bucket on a loopback SeaweedFS, against copying down, converting and copying up."""

import json
import os
import shutil
import sys

from benchmarks import peers
from benchmarks.measuring import Run, against, cleared, median, print_table, run_command, run_job, seconds, size_of
from tests.support.checks import CKPTFORGE
from tests.support.proxy import Proxy
from tests.support.servers import BUCKET, SeaweedFS

SOURCE = f"s3://{BUCKET}/source"
LATENCY = 0.03


def recipe(name):
    return {"source": SOURCE, "output": {"uri": f"s3://{BUCKET}/{name}", "dtype": "bf16"}}


def measure(inputs, runs, device, start_service):
    aws = shutil.which("aws")
    if aws is None:
        print("\nThe bucket figures need the AWS command line, which is not on PATH.", file=sys.stderr)
        return
    with SeaweedFS() as store:

        def sync(*places):
            return run_command(aws, "s3", "sync", "--quiet", *places, environment=store.environment)

        sync(inputs.zero3(), SOURCE)
        with start_service(store.environment) as service:
            _against_copying(service, store, sync, peers.deepspeed_script(inputs, "zero_to_torch.py"), runs, device)
        with Proxy(store.url) as proxy, start_service(store.environment | {"AWS_ENDPOINT_URL": proxy.url}) as service:
            _with_latency(service, proxy, runs)


def _against_copying(service, store, sync, to_torch, runs, device):
    copy, converted = service.folder / "copy", service.folder / "converted"
    results = []
    for number in range(runs):
        script = (*to_torch, cleared(copy), cleared(converted), "--dtype", "bf16")
        parts = sync(SOURCE, copy), run_command(*script), sync(converted, f"s3://{BUCKET}/theirs{number}")
        peer = Run(sum(part.seconds for part in parts), max(part.peak_memory for part in parts), size_of(copy))
        scratch = size_of(copy) + size_of(converted)
        cleared(copy)
        options = ("--dtype", "bf16", "--device", device)
        one_shot = (CKPTFORGE, "convert", SOURCE, f"s3://{BUCKET}/command{number}", *options)
        by_command = run_command(*one_shot, environment=store.environment)
        manifest = store.client.get_object(Bucket=BUCKET, Key=f"command{number}/ckptforge.json")["Body"].read()
        os.sync()
        job = run_job(service, recipe(f"job{number}"))
        results.append(
            (peer, Run(by_command.seconds, json.loads(manifest)["stats"]["peak_memory"], job.bytes_read), job)
        )
    run_command(CKPTFORGE, "diff", converted, f"s3://{BUCKET}/job0", environment=store.environment)
    name, peer_name = "ZeRO-3, 500M, to bf16", "`aws s3 sync`, the script, `aws s3 sync`"
    table = peers.rows(name, peer_name, 3, *map(median, zip(*results, strict=True)), scratch)
    print_table("From bucket to bucket", peers.HEADER, table)


def _with_latency(service, proxy, runs):
    timed = {0: [], LATENCY: []}
    for number in range(runs):
        for proxy.delay, results in timed.items():
            os.sync()
            proxy.reset()
            results.append(run_job(service, recipe(f"delayed-{proxy.delay}-{number}")))
    prompt, delayed = (median(results).seconds for results in timed.values())
    masters = 4 * service.get("/v1/jobs", limit=1)["data"][0]["result"]["model"]["parameters"]
    slower, fetched = delayed / prompt, proxy.downloaded / masters
    table = [
        (
            "Time with 30 ms added to each request",
            f"{seconds(delayed)}, or {slower:.2f}x the {seconds(prompt)} without",
            against(slower <= 1.3, "1.3x"),
        ),
        (
            "Bytes fetched, over the master weights' bytes",
            f"{fetched:.3f}x, in {proxy.requests.total()} requests in all",
            against(fetched <= 1.05, "1.05x"),
        ),
    ]
    print_table("The same job through a counting proxy", ("Measure", "Result", "Target"), table)

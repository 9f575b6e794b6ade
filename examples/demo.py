"""Starts the embedded service, converts the ZeRO-3 checkpoint beside this file through HTTP, and stops."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[1]
REQUEST = {"recipe": {"source": "examples/zero3-llama", "output": {"dtype": "bfloat16"}}}


def convert_through(url: str) -> dict:
    print(f"POST {url}/v1/jobs {json.dumps(REQUEST)}")
    with httpx.Client(base_url=url, headers={"Prefer": "wait=60"}, timeout=90, trust_env=False) as service:
        job = service.post("/v1/jobs", json=REQUEST).raise_for_status().json()
        return service.get(f"/v1/jobs/{job['id']}").raise_for_status().json()


def run_service(home: str, outputs: Path) -> dict:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CKPTFORGE_")}
    environment |= {"CKPTFORGE_HOME": home, "CKPTFORGE_OUTPUT_ROOT": str(outputs)}
    command = [sys.executable, "-m", "ckptforge_workers", "serve", "--port", "0"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **output) as service:
        try:
            for line in service.stdout:
                if address := re.search(r"Serving on (http://[\d.:]+)", line):
                    return convert_through(address[1])
                print(line, end="")
            sys.exit("The service did not start.")
        finally:
            service.terminate()
            service.communicate()


def main() -> None:
    print("Starting the API and a worker...")
    with tempfile.TemporaryDirectory() as home:
        job = run_service(home, Path(sys.argv[1]).absolute() if sys.argv[1:] else ROOT / "demo-output")
    if job["status"] != "succeeded":
        sys.exit(f"The job is {job['status']}: {job['error'] or job['waiting_reason']}")
    model = job["result"]["model"]
    print(f"\n{job['id']} succeeded: {model['tensors']} tensors, {model['parameters']:,} parameters, in")
    print(os.path.relpath(job["recipe"]["output"]["uri"]))
    for file in job["result"]["files"]:
        print(f"  {file['name']:<24}{file['size']:>8,} bytes   sha256 {file['sha256'][:12]}")
    print(
        "\nTo keep the service running, with its dashboard at http://127.0.0.1:8000:\n\n  .venv/bin/ckptforge serve\n"
    )


if __name__ == "__main__":
    main()

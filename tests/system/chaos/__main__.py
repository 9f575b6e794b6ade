import argparse
import os
import shutil
import tempfile
from pathlib import Path

from tests.support.servers import DUMMY_AWS, PostgreSQL, SeaweedFS, free_port
from tests.system.chaos.storm import run

parser = argparse.ArgumentParser(prog="python -m tests.system.chaos", description="Random faults over shared jobs.")
parser.add_argument("--faults", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--workers", type=int, default=4)
parser.add_argument("--pause", type=float, default=0.6, help="mean seconds between faults")
arguments = parser.parse_args()
for name in [name for name in os.environ if name.startswith(("AWS_", "CKPTFORGE_"))]:
    del os.environ[name]
os.environ.update(DUMMY_AWS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}", OMP_NUM_THREADS="1")

folder = Path(tempfile.mkdtemp(prefix="ckptforge-chaos-"))
print(f"The log is {folder}/service.log, and stays if the run fails.", flush=True)
with PostgreSQL() as postgresql, SeaweedFS() as seaweedfs:
    struck, seen = run(folder, postgresql, seaweedfs, **vars(arguments))
shutil.rmtree(folder)
print(f"{struck.total():,} faults: {dict(struck)}\nEvents of the jobs: {dict(seen)}")
print("No job was lost, no output was partial or doubled, and no upload stays open.")

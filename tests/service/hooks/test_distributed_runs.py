"""Two-process runs of the real frameworks, each saving three times and keeping one checkpoint.

They run on CPUs with gloo: ZeRO-3, PEFT, and Lightning's DDP.
"""

import json
import os
import subprocess
import sys
from uuid import uuid4

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.service.hooks.kit import flush, held_steps, llama, loaded, recorded
from tests.support import warm
from tests.support.buckets import Prefix
from tests.support.checks import assert_identical
from tests.support.servers import ROOT, free_port

pytestmark = [pytest.mark.timeout(900), pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked")]
WITH_SERVICE = ["zero3", "peft_zero3", "lit"]
WITHOUT_SERVICE = ["zero3", "peft", "lit"]
ON_CPU = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def stage(seaweedfs):
    return Prefix(seaweedfs.client)


@pytest.fixture(scope="module")
def runs(service, stage):
    """Call with a run's name for its folder."""
    top, stopped = service.folder / uuid4().hex, f"http://127.0.0.1:{free_port()}"
    plans = [(name, "up", {"client": service.url, "wait": True}) for name in WITH_SERVICE]
    plans += [(name, "down", {"client": stopped, "wait": True, "wait_seconds": 0.2}) for name in WITHOUT_SERVICE]
    plans += [("bare_nodes", "up", {"client": service.url, "stage": f"{stage.uri}/stage"})]
    arguments = []
    for name, state, options in plans:
        folder = top / f"{name}-{state}"
        folder.mkdir(parents=True)
        arguments.append([name, str(folder), {**options, "output": "out/{step}", "metadata": {"run": folder.name}}])
    environment = os.environ | ON_CPU | {"AWS_ENDPOINT_URL": stage.client.meta.endpoint_url}
    command = [*warm.python("training"), "-m", "tests.service.hooks.runs", json.dumps(arguments)]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=800)

    def finished(name):
        assert json.loads((top / name / "exit_codes").read_text()) == [0, 0], (top / name / "log").read_text()
        return top / name

    return finished


def merged_by_peft(folder, step):
    model = get_peft_model(llama(), LoraConfig.from_pretrained(folder / "run/checkpoint-3"))
    model.load_state_dict(recorded(folder, step))
    return model.merge_and_unload().state_dict()


def assert_one_model_per_save(service, folder, steps):
    jobs = service.get("/v1/jobs", **{"metadata.run": folder.name})["data"]
    found = sorted((job["metadata"]["step"], job["status"]) for job in jobs)
    assert found == [(step, "succeeded") for step in steps], (folder / "log").read_text()
    for step in steps:
        if folder.name.startswith("peft"):
            torch.testing.assert_close(loaded(folder / f"out/{step}"), merged_by_peft(folder, step), atol=1e-6, rtol=0)
        else:
            assert_identical(loaded(folder / f"out/{step}"), recorded(folder, step))


@pytest.mark.parametrize("name", WITH_SERVICE)
def test_each_save_becomes_a_loadable_model(service, runs, name):
    folder = runs(f"{name}-up")
    assert_one_model_per_save(service, folder, [1, 2, 3])
    assert held_steps(folder / "run") == []


@pytest.mark.parametrize("name", WITHOUT_SERVICE)
def test_a_run_ends_with_the_service_stopped_and_loses_no_save(service, runs, name):
    folder = runs(f"{name}-down")
    assert "not submitted after 0.2 s: step 1, 2, 3" in (folder / "log").read_text()
    assert len([*folder.glob("run/checkpoint-*"), *folder.glob("run/epoch*.ckpt")]) == 1
    flush(service, folder / "run")
    assert_one_model_per_save(service, folder, [1, 2, 3])
    assert held_steps(folder / "run") == []


def test_nodes_without_a_shared_disk_each_stage_their_own_files(service, runs, stage, bucket):
    folder = runs("bare_nodes-up")
    assert [len(list(folder.glob(f"node{node}/global_step2/*_optim_states.pt"))) for node in (0, 1)] == [1, 1]
    assert held_steps(folder / "node1") == []
    flush(service, folder / "node0")
    assert_one_model_per_save(service, folder, [1, 2])
    assert (stage.names("stage"), stage.open_uploads(), held_steps(folder / "node0")) == ([], [], [])

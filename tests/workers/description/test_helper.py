"""The process that runs transformers, and what a job's own process is spared."""

import os
import subprocess
import sys

import psutil
import torch

from tests.support.checks import EXAMPLE, refused, save_model
from tests.support.servers import wait_until
from tests.workers.steps.kit import Run, build, saved

PLAN = """
import psutil, sys
from ckptforge_workers import plan
print(plan({"source": sys.argv[1]}).check.model_class, "transformers" in sys.modules)
print(*(child.pid for child in psutil.Process().children()))
"""


def test_a_process_starts_a_helper_only_for_a_new_config_and_takes_it_along(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "_CKPTFORGE_HELPER": str(tmp_path / "gone")}
    new, known = (
        subprocess.check_output([sys.executable, "-c", PLAN, EXAMPLE], env=environment, text=True) for _ in "12"
    )
    *said, helper = new.split()
    assert said == known.split() == ["LlamaForCausalLM", "False"]

    def has_ended():
        return not psutil.pid_exists(int(helper)) or psutil.Process(int(helper)).status() == psutil.STATUS_ZOMBIE

    wait_until(has_ended, "the helper's end", ignoring=[psutil.NoSuchProcess])


def test_code_and_kernels_that_a_config_names_never_run(tmp_path):
    named = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}, "attn_implementation": "org/kernel"}
    source = saved(build("LlamaForCausalLM"), tmp_path / "in")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run = Run(source, {"op": "set_config", "values": named})
    assert run.manifest.check.model_class == "LlamaForCausalLM"
    assert (run.folder / "own.py").exists()
    assert not (tmp_path / "ran").exists()


def test_a_config_that_claims_too_many_layers_is_refused_unbuilt(tmp_path):
    source = save_model(tmp_path / "in", {"w": torch.ones(1)}, {"model_type": "llama", "num_hidden_layers": 10**9})
    with refused("limit_exceeded", "num_hidden_layers"):
        Run(source)

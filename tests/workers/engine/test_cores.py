import os

import pytest
import torch

from ckptforge.errors import ConversionError
from ckptforge_workers.engine import conversion, cores, in_process
from tests.support.synthetic_zero import write_zero

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000\n", "pod/job/cpu.max": "400000 100000\n"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "10000\n"}, 1),
        ("1:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 16),
        (None, {}, 16),
    ],
)
def test_the_tightest_quota_bounds_the_cores(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | ({"own": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_MOUNTS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert cores.usable_cores() == expected


def test_the_setting_reaches_the_pipeline_and_changes_no_byte(tmp_path, monkeypatch):
    source = write_zero(tmp_path / "run", {f"w{n}": torch.randn(30, 30) for n in range(9)}, 3, 2)
    real, used, outputs = conversion.Pipeline, [], set()
    monkeypatch.setattr(
        conversion, "Pipeline", lambda sizing, *rest: used.append(sizing.threads) or real(sizing, *rest)
    )
    for setting in ("", "1", "12"):
        monkeypatch.setenv("CKPTFORGE_THREADS", setting)
        output = {"uri": str(tmp_path / f"out{setting}.safetensors"), "dtype": "bf16"}
        outputs.add(in_process.convert({"source": str(source), "output": output}, memory_budget=2**14).files[0].sha256)
    assert (used, len(outputs)) == ([cores.usable_cores(), 1, 12], 1)
    monkeypatch.setenv("CKPTFORGE_THREADS", "0")
    with pytest.raises(ConversionError, match="CKPTFORGE_THREADS"):
        in_process.plan({"source": str(source)})

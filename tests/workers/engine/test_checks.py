"""The checks of a recipe's `verify`, through whole conversions."""

import shlex
import sys
from types import SimpleNamespace

import pytest
import torch

from ckptforge.storage.folder import FolderUpload
from ckptforge.storage.s3 import S3Store
from ckptforge_workers import convert, plan
from ckptforge_workers.engine.forward import check
from tests.support import warm
from tests.support.checks import assert_identical, contents, read_model, refused, save_model
from tests.workers.engine.models import save_tiny
from tests.workers.steps.kit import build, saved

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


@pytest.fixture
def source(tmp_path):
    folder = saved(build("LlamaForCausalLM", vocab_size=100_000), tmp_path / "in")
    (folder / "modules.json").write_text("[]")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_finite_refuses_even_what_is_allowed(value, dtype, tmp_path):
    tensor = torch.zeros(300_000, dtype=dtype)
    tensor[-1] = value
    recipe = {"source": save_model(tmp_path / "in", {"bad": tensor}), "output": tmp_path / "out", "allow": "non_finite"}
    with refused("non_finite", "bad"):
        convert(recipe | {"verify": "finite"})
    assert not (tmp_path / "out").exists()
    assert any("NaN or infinity" in warning for warning in convert(recipe).warnings)


def test_readback_is_not_counted_as_reading_a_source(source, tmp_path):
    plain, phases = convert({"source": source, "output": tmp_path / "plain"}), []
    recipe = {"source": source, "output": tmp_path / "out", "verify": ["finite", "readback"]}
    checked = convert(recipe, on_progress=lambda progress: phases.append(progress.phase))
    assert "verifying" in phases
    assert (checked.sources, checked.files) == (plain.sources, plain.files)
    assert checked.stats.bytes_read == plain.stats.bytes_read


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda data: data[:-1] + bytes([data[-1] ^ 1]), "SHA-256"), (lambda data: data[:-1], "bytes instead of")],
)
def test_readback_catches_a_bad_disk_and_spares_the_old_output(damage, words, source, tmp_path, monkeypatch):
    recipe = {"source": source, "output": {"uri": tmp_path / "out", "if_exists": "replace"}, "verify": "readback"}
    convert(recipe)
    before, write = contents(tmp_path / "out"), FolderUpload.write

    def faulty(self, data):
        write(self, memoryview(damage(bytes(data))) if self.uri.endswith(".safetensors") else data)

    monkeypatch.setattr(FolderUpload, "write", faulty)
    with refused("verification_failed", "model.safetensors", words):
        convert(recipe)
    assert contents(tmp_path / "out") == before


def test_readback_in_a_bucket(source, bucket, monkeypatch):
    convert({"source": source, "output": f"{bucket.uri}/good", "verify": "readback"})
    assert "ckptforge.json" in bucket.names("good")
    read = S3Store.read_into

    def faulty(self, entry, offset, buffers):
        read(self, entry, offset, buffers)
        if entry.uri.endswith(".safetensors") and offset:
            buffers[0][0] ^= 1

    monkeypatch.setattr(S3Store, "read_into", faulty)
    with refused("verification_failed", "model.safetensors"):
        convert({"source": source, "output": f"{bucket.uri}/bad", "verify": "readback"})
    assert bucket.names("bad") == bucket.open_uploads() == []


@pytest.fixture
def run_trials_with(tmp_path, monkeypatch):
    """Call with a shell script that takes the place of python."""

    def replace(script):
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o700)
        monkeypatch.setattr(check, "sys", SimpleNamespace(executable=str(tmp_path / "python"), path=sys.path))

    return replace


@pytest.fixture
def warm_trials(run_trials_with):
    run_trials_with(f'exec {shlex.join(warm.python("training"))} "$@"')


def test_forward_passes_in_a_bucket_after_a_graft_and_a_resize(tmp_path, bucket, warm_trials):
    for seed, name in enumerate(["target", "donor"]):
        save_tiny("LlavaForConditionalGeneration", tmp_path / name, seed)
    steps = [
        {"op": "graft", "donor": tmp_path / "donor", "match": r"multi_modal_projector\."},
        {"op": "interpolate_positions", "image_size": 24},
    ]
    output = {"uri": f"{bucket.uri}/out", "max_shard_size": 8000}
    convert({"source": tmp_path / "target", "steps": steps, "output": output, "verify": ["readback", "forward"]})
    got, donor = read_model(bucket.download("out", tmp_path / "out")), read_model(tmp_path / "donor")
    connector = [name for name in donor if "projector" in name]
    assert len(connector) == 4
    assert_identical({name: got[name] for name in connector}, {name: donor[name] for name in connector})


def test_forward_fails_on_a_wrongly_renamed_tensor_and_spares_the_old_output(tmp_path, warm_trials):
    save_tiny("Idefics3ForConditionalGeneration", tmp_path / "in")
    recipe = {"source": tmp_path / "in", "output": {"uri": tmp_path / "out", "if_exists": "replace"}}
    convert(recipe)
    before = contents(tmp_path / "out")
    steps = [{"op": "rename", "match": "modality_projection", "to": "projector"}]
    with refused("verification_failed", "Missing: model.connector.modality_projection", "Unexpected: model.connector"):
        convert(recipe | {"steps": steps, "verify": "forward"})
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("config", "output", "words"),
    [
        (LLAMA, "out.safetensors", "one file"),
        (None, "out", "no config.json"),
        ({"model_type": "homemade"}, "out", "homemade"),
        ({"model_type": ["llama"]}, "out", "model_type"),
        (LLAMA | {"architectures": ["MyLlama"]}, "out", "MyLlama"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, "out", "quantized"),
    ],
)
def test_forward_is_refused_up_front_where_it_cannot_run(config, output, words, tmp_path):
    source = save_model(tmp_path / "in", {"a": torch.ones(2)}, config)
    with refused("unsupported_feature", words):
        plan({"source": source, "output": tmp_path / output, "verify": "forward"})


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        ("kill -9 $$", "out_of_memory", "whole model"),
        ('echo "offline=$HF_HUB_OFFLINE"; exit 7', "verification_failed", "status 7: offline=1"),
        ("exit 0", "verification_failed", "crashed"),
    ],
)
def test_a_forward_process_that_gives_no_verdict_fails_the_job(script, code, words, source, tmp_path, run_trials_with):
    run_trials_with(script)
    with refused(code, words):
        convert({"source": source, "output": tmp_path / "out", "verify": "forward"})
    assert not (tmp_path / "out").exists()

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from ckptforge_workers import convert
from ckptforge_workers.cli.app import app
from tests.support.checks import EXAMPLE, EXAMPLE_WEIGHTS, assert_identical, read_model, refused, run_cli


def invoke(*arguments, **options):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)], **options)


def test_it_takes_the_flags_of_zero_to_fp32(tmp_path):
    flags = ["-t", "global_step3", "--max_shard_size", "20KB", "--safe_serialization", "--exclude_frozen_parameters"]
    done = run_cli("convert", EXAMPLE, "out", *flags, "--json", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == json.loads((tmp_path / "out/ckptforge.json").read_text())
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    trained = load_file(EXAMPLE_WEIGHTS)
    del trained["lm_head.weight"]  # tied, so the loader makes it
    assert_identical(read_model(tmp_path / "out"), trained)


def test_flags_override_a_recipe_and_add_to_its_steps(tmp_path):
    recipe = f"source: {EXAMPLE}\nsteps: [{{op: keep, match: norm}}]\noutput: {{uri: unused, dtype: fp16}}"
    step = "{op: strip_prefix, prefix: model.}"
    done = invoke(EXAMPLE, tmp_path / "out.pt", "--recipe", "-", "--dtype", "bf16", "--step", step, input=recipe)
    assert done.exit_code == 0, done.output
    trained = load_file(EXAMPLE_WEIGHTS)
    wanted = {name.removeprefix("model."): tensor.bfloat16() for name, tensor in trained.items() if "norm" in name}
    assert_identical(torch.load(tmp_path / "out.pt", weights_only=True), wanted)


def test_a_dry_run_says_what_would_change_and_writes_nothing(tmp_path):
    done = invoke(EXAMPLE, tmp_path / "out", "--dry-run", "--step", '{"op": "drop", "match": "up_proj"}')
    assert "- model.layers.{0,1}.mlp.up_proj.weight" in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "status", "code"),
    [
        ([], 2, "invalid_recipe"),
        ([EXAMPLE], 2, "invalid_recipe"),
        (["--recipe", "missing.yaml"], 2, "invalid_recipe"),
        ([EXAMPLE, "out", "--dtype", "int4"], 2, "invalid_recipe"),
        ([EXAMPLE, "out", "--device", "tpu"], 2, "invalid_recipe"),
        ([EXAMPLE, "out", "--device", "cuda:99"], 1, "unsupported_feature"),
        (["missing", "out"], 1, "source_not_found"),
    ],
)
def test_errors_are_coded(arguments, status, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_json, as_text = invoke(*arguments, "--json"), invoke(*arguments)
    assert (as_json.exit_code, json.loads(as_json.stdout)["error"]["code"]) == (status, code)
    assert (as_text.stdout, as_text.stderr.partition(":")[0]) == ("", f"error ({code})")
    assert list(tmp_path.iterdir()) == []


def test_a_source_that_changes_midway_is_noticed(tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    rank = next(source.rglob("*rank_1*optim_states.pt"))

    def overwrite(progress):
        if progress.bytes_done:
            rank.write_bytes(rank.read_bytes())

    with refused("source_changed", rank.name):
        convert({"source": source, "output": tmp_path / "out"}, memory_budget=4096, on_progress=overwrite)
    assert not (tmp_path / "out").exists()

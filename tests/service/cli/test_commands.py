import json
import os
import shutil
from uuid import uuid4

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from ckptforge_workers import load
from ckptforge_workers.cli.app import app
from tests.service.client.kit import KEY
from tests.support.checks import EXAMPLE, assert_identical, read_model, save_model
from tests.support.servers import free_port, wait_until
from tests.workers.readers.saving import save_dcp


@pytest.fixture
def cli(service):
    def run(*arguments, status=0):
        environment = {"CKPTFORGE_URL": service.url, "CKPTFORGE_API_KEY": KEY}
        result = CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


def test_submit_follow_list_and_download(cli, tmp_path):
    label = f"run={uuid4().hex}"
    job_id = cli("submit", EXAMPLE, "--dtype", "bf16", "--metadata", label).strip()
    assert f"{job_id}: succeeded" in cli("jobs", "show", job_id, "--wait")
    assert "Accepted." in cli("jobs", "show", job_id, "--events")
    assert [job["id"] for job in cli("jobs", "list", "--metadata", label, "--json")["data"]] == [job_id]
    assert job_id in cli("jobs", "list", "--status", "succeeded")
    assert str(tmp_path / "config.json") in cli("jobs", "download", job_id, tmp_path, "--json")["files"]
    expected = {name: value.bfloat16() for name, value in load(EXAMPLE).items() if name != "lm_head.weight"}  # tied
    assert_identical(read_model(tmp_path), expected)


def test_a_dry_run_shows_its_plan_and_has_no_files(cli, tmp_path):
    job = cli("submit", EXAMPLE, "--dry-run", "--json")
    assert job["result"]["dry_run"]
    assert "dry run" in cli("jobs", "download", job["id"], tmp_path, "--json", status=1)["error"]["message"]


def test_cancel_and_retry(cli, slow_replies_count):
    job_id = cli("submit", EXAMPLE, "--device", "cuda").strip()
    assert cli("jobs", "show", job_id, "--wait-seconds", 0, "--json", status=3)["error"]["code"] == "not_finished"
    assert cli("jobs", "cancel", job_id, "--json")["status"] == "canceled"
    assert cli("jobs", "show", job_id, "--wait", "--json", status=1)["error"]["code"] == "canceled"
    assert cli("jobs", "retry", job_id, "--json")["retry_of"] == job_id


@pytest.mark.parametrize(
    ("arguments", "status", "code"),
    [
        ([EXAMPLE / "absent", "--wait"], 1, "source_not_found"),
        ([EXAMPLE, "--dtype", "int3"], 2, "invalid_recipe"),
        ([EXAMPLE, "--device", "tpu"], 2, "invalid_recipe"),
        ([EXAMPLE, "--metadata", "run"], 2, "invalid_setting"),
        ([EXAMPLE, "--stage", "staging"], 2, "invalid_recipe"),
    ],
)
def test_exit_statuses(cli, arguments, status, code):
    assert cli("submit", *arguments, "--json", status=status)["error"]["code"] == code


def test_a_service_that_is_down_is_worth_another_try(cli, monkeypatch):
    monkeypatch.setattr("ckptforge.client.connection.retrying", lambda attempt, seconds: attempt())
    closed = f"http://127.0.0.1:{free_port()}"
    assert cli("jobs", "list", "--url", closed, "--json", status=3)["error"]["code"] == "unavailable"


@pytest.fixture
def unseen_run(tmp_path):
    """Outside the service's roots, with things that no conversion reads."""
    for number in (2, 3):
        shutil.copytree(EXAMPLE, tmp_path / f"run/checkpoint-{number}")
    save = tmp_path / "run/checkpoint-3"
    shutil.copytree(save / "global_step3", save / "global_step1")
    for name in ("optimizer.pt", "rng_state_0.pth", ".env"):
        (save / name).write_text("unread")
    return tmp_path / "run"


def test_staging_uploads_one_save_and_nothing_else(cli, bucket, unseen_run):
    arguments = ["submit", unseen_run, "--checkpoint", "latest", "--json"]
    assert cli(*arguments, status=1)["error"]["code"] == "access_denied"
    job = cli(*arguments, "--stage", f"{bucket.uri}/stage", "--device", "cuda")
    staged = {name.partition("/1/run/checkpoint-3/")[2] for name in bucket.names("stage")}
    weights = {f"global_step3/{path.name}" for path in (EXAMPLE / "global_step3").iterdir()}
    assert staged == {"config.json", "generation_config.json", "latest", *weights}
    cli("jobs", "cancel", job["id"])


def test_staged_inputs_go_once_the_job_has_succeeded(cli, bucket, unseen_run, tmp_path):
    tag = unseen_run / "checkpoint-3/global_step3"  # whose config is in the folder above
    other = tmp_path / "other/weights.pt"
    other.parent.mkdir()
    torch.save({name: 3 * value for name, value in load(EXAMPLE).items()}, other)
    step = json.dumps({"op": "average", "others": [str(other)]})
    cli("submit", tag, f"{bucket.uri}/out", "--step", step, "--stage", f"{bucket.uri}/stage", "--wait")
    assert (bucket.names("stage"), bucket.open_uploads()) == ([], [])
    output = bucket.download("out", tmp_path / "out")
    assert (output / "config.json").exists()
    torch.testing.assert_close(read_model(output), {name: 2 * value for name, value in load(EXAMPLE).items()})


def staged_names(cli, bucket, *arguments):
    """No worker takes the job, so the copy stays to be looked at."""
    cli("jobs", "cancel", cli("submit", *arguments, "--stage", f"{bucket.uri}/stage", "--device", "cuda").strip())
    return {name.split("/", 3)[3] for name in bucket.names("stage")}


def write(folder, names, text="unread"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("weights", ["model.pt", "model_best.pth.tar"])
def test_staging_a_project_sends_its_model_and_the_code_that_it_needs(cli, bucket, tmp_path, weights):
    project = tmp_path / "proj"
    write(project, ["secrets.env", "train.py", "notes.json", "data/rows.pt", "wandb/config.json", "optimizer.pt"])
    write(project, ["old/checkpoint-1/model.safetensors", "old/checkpoint-1/optimizer.pt", "layers.py", "vocab.txt"])
    write(project, ["config.json"], json.dumps({"auto_map": {"AutoModel": "modeling.Net"}}))
    write(project, ["modeling.py"], "from .layers import Block")
    torch.save({"weight": torch.ones(2)}, project / weights)
    sent = {weights, "config.json", "vocab.txt", "modeling.py", "layers.py"}
    assert staged_names(cli, bucket, project) == {f"proj/{name}" for name in sent}


def test_staging_an_adapter_sends_what_was_trained_along_with_it(cli, bucket, tmp_path):
    adapter, sent = tmp_path / "adapter", ["adapter_model.safetensors", "value_head.bin", "2_Dense/model.safetensors"]
    sent.append("vision_tower/model.safetensors")
    write(adapter, ["README.md", "optimizer.pt", "2_Dense/notes.txt", "vision_tower/notes.txt"])
    write(adapter, configs := ["adapter_config.json", "2_Dense/config.json"], "{}")
    for name in sent:
        save_file({"layer.lora_A.weight": torch.ones(2, 2)}, adapter / name)
    names = staged_names(cli, bucket, f"{bucket.uri}/base", "--lora", adapter)
    assert names == {f"adapter/{name}" for name in (*sent, *configs)}


def test_a_base_with_no_weights_is_staged_too(cli, bucket, tmp_path):
    write(tmp_path, ["base/notes.txt"])
    shutil.copy(EXAMPLE / "config.json", tmp_path / "base")
    assert staged_names(cli, bucket, f"{bucket.uri}/weights.pt", "--base", tmp_path / "base") == {"base/config.json"}


def test_a_staged_copy_goes_though_nobody_waits(cli, bucket, unseen_run):
    arguments = ["submit", unseen_run / "checkpoint-2", "--stage", f"{bucket.uri}/stage", "--idempotency-key", uuid4()]
    job_id = cli(*arguments).strip()
    assert cli("jobs", "show", job_id, "--wait", "--json")["result"]["recipe"]["source"]["uri"] == "checkpoint-2"
    wait_until(lambda: not bucket.names("stage"), "the copy to go")
    assert (cli(*arguments).strip(), bucket.names("stage")) == (job_id, [])


def test_a_key_that_is_used_again_leaves_the_first_jobs_copy_alone(cli, bucket, tmp_path):
    first, second = (save_model(tmp_path / f"{n}/final", {"weight": torch.full((2,), float(n))}) for n in (1, 2))
    options = ["--stage", f"{bucket.uri}/stage", "--device", "cuda", "--idempotency-key", uuid4(), "--json"]
    job = cli("submit", first, *options)
    (staged,) = bucket.names("stage")
    assert cli("submit", second, *options, status=1)["error"]["code"] == "idempotency_key_reused"
    assert bucket.get(f"stage/{staged}") == (first / "model.safetensors").read_bytes()
    cli("jobs", "cancel", job["id"])


def test_a_repeat_never_writes_over_the_copy_that_a_job_may_be_reading(cli, strict, tmp_path):
    arguments = [
        "submit",
        tmp_path,
        "--stage",
        "s3://stage",
        "--device",
        "cuda",
        "--idempotency-key",
        uuid4(),
        "--json",
    ]
    weights = save_model(tmp_path, {"weight": torch.ones(2)}) / "model.safetensors"
    job, before, staged = cli(*arguments), weights.stat(), dict(strict.objects)
    assert cli(*arguments)["id"] == job["id"]
    save_model(tmp_path, {"weight": torch.zeros(2)})
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cli(*arguments, status=1)["error"]["code"] == "idempotency_key_reused"
    assert [strict.objects[key] is stored for key, stored in staged.items()] == [True]
    cli("jobs", "cancel", job["id"])


def test_staging_sends_the_extra_files_of_a_configs_class(cli, bucket, tmp_path):
    folder = save_model(tmp_path / "jev", {"weight": torch.ones(2)}, {"model_type": "jev"})
    write(folder, ["head.safetensors", "other.safetensors"])
    assert staged_names(cli, bucket, folder) == {"jev/config.json", "jev/model.safetensors", "jev/head.safetensors"}


def test_a_staged_folder_of_two_runs_is_refused_as_it_is_here(cli, bucket, tmp_path):
    save_dcp(save_model(tmp_path, {"weight": torch.ones(2)}) / "pytorch_model_fsdp_0", {"weight": torch.zeros(2)})
    write(tmp_path, ["trainer_state.json"], "{}")
    job = cli("submit", tmp_path, "--stage", f"{bucket.uri}/stage", "--wait", "--json", status=1)
    assert "two runs" in job["error"]["message"]


def test_warnings_reach_the_list_and_the_services_log(cli, service, tmp_path):
    source = service.folder / f"{uuid4().hex}.pt"
    torch.save({"state_dict": {"weight": torch.ones(2), "note": "no tensor"}}, source)
    job = cli("submit", source, "--wait", "--json")
    assert job["result"]["warnings"]
    for warning in job["result"]["warnings"]:
        assert f"warning: {warning}" in cli("jobs", "list", "--limit", 1)
        wait_until(lambda line=f"WARNING {job['id']} warning: {warning}": line in service.log, "the log")


def test_a_refused_submission_leaves_nothing_staged(cli, bucket, unseen_run, tmp_path):
    stage = ["--stage", f"{bucket.uri}/stage", "--json"]
    outside = cli("submit", unseen_run / "checkpoint-2", tmp_path / "out", *stage, status=1)
    assert outside["error"]["code"] == "access_denied"
    assert cli("submit", unseen_run, *stage, status=1)["error"]["code"] == "ambiguous_input"
    assert bucket.names("stage") == []

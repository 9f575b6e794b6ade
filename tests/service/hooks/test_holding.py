"""What becomes of a checkpoint between its save and its job's end."""

import errno
import json
import os
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ckptforge.hooks import convert_checkpoint
from ckptforge.hooks.saves import Save
from ckptforge.hooks.template import Template
from ckptforge.schemas.training import Training
from ckptforge.storage.copies import HELD
from tests.service.hooks.kit import Switch, flush, held_steps
from tests.support.checks import EXAMPLE, refused
from tests.support.servers import wait_until


def write_now(original, path):
    """A disk's clock is coarse, and might give two saves one time."""
    shutil.copyfile(original, path)
    os.utime(path, ns=(time.time_ns(),) * 2)


class Loop:
    """Stands in for a DeepSpeed loop, with the files of a real save. The service starts out of reach."""

    def __init__(self, service, folder):
        self.switch, self.folder, self.run = Switch(service, up=False), folder, folder / "run"

    def save(self, tag, **options):
        shutil.copytree(EXAMPLE / "global_step3", self.run / tag, dirs_exist_ok=True, copy_function=write_now)
        shutil.copyfile(EXAMPLE / "config.json", self.run / "config.json")
        (self.run / "latest").write_text(tag)
        self.tell(**options)

    def tell(self, **options):
        defaults = {"output": self.folder / "out/{step}", "metadata": {"run": self.folder.name}, "wait_seconds": 0}
        convert_checkpoint(self.run, client=self.switch.client, **defaults | options)

    def jobs(self):
        """Once the service is back and all is settled. By step, since it may come back for any save first."""
        self.switch.reconnect(self.run)
        jobs = self.switch.client.jobs(metadata={"run": self.folder.name})
        return sorted((job.metadata["step"], job.status) for job in jobs)


@pytest.fixture
def loop(service, folder):
    return Loop(service, folder)


@pytest.mark.parametrize("links", [True, False])
def test_a_deleted_checkpoint_is_converted_when_the_service_returns(loop, monkeypatch, links):
    def no_links(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", no_links)
    loop.save("global_step7")
    assert {path.stat().st_nlink for path in (loop.run / "global_step7").iterdir()} == {2 if links else 1}
    shutil.rmtree(loop.run / "global_step7")
    assert loop.jobs() == [(7, "succeeded")]
    assert (loop.folder / "out/7/config.json").exists()
    assert not list((loop.run / HELD).iterdir())


def test_one_job_however_often_and_by_whichever_rank_it_is_told(loop, monkeypatch):
    loop.save("global_step1")
    loop.tell()
    assert loop.jobs() == [(1, "succeeded")]
    loop.tell()
    monkeypatch.setenv("RANK", "1")
    loop.tell(step=2)
    assert loop.jobs() == [(1, "succeeded")]


def test_two_runs_whose_files_look_alike_get_a_job_each(loop):
    loop.save("global_step1", output=None)
    twin = shutil.copytree(loop.run, loop.folder / "twin", ignore=shutil.ignore_patterns(HELD))  # keeps times
    loop.jobs()
    loop.run = twin
    loop.tell(output=None)
    assert loop.jobs() == [(1, "succeeded")] * 2


def test_a_tag_that_every_save_rewrites_is_copied(loop):
    loop.save("current", step=1)
    loop.save("current", step=2)
    assert loop.jobs() == [(1, "succeeded"), (2, "succeeded")]


def test_a_save_that_was_written_over_is_not_converted(loop, caplog, monkeypatch):
    """The hook found it whole, and was waiting for the service when it happened."""
    is_asking, is_back, send = threading.Event(), threading.Event(), loop.switch.handle_request

    def once_back(request):
        is_asking.set()
        is_back.wait()
        return send(request)

    monkeypatch.setattr(loop.switch, "handle_request", once_back)
    loop.switch.up = True
    loop.save("global_step1")
    wait_until(is_asking.is_set, "the hook's first request")
    loop.save("global_step1")
    is_back.set()
    assert loop.jobs() == [(1, "succeeded")]
    assert "written over by a later save" in caplog.text


def test_one_output_ends_up_with_the_newest_save(loop):
    for step in (1, 2, 3):
        loop.save(f"global_step{step}", output=loop.folder / "newest")
    assert loop.jobs()[-1] == (3, "succeeded")
    assert json.loads((loop.folder / "newest/ckptforge.json").read_text())["recipe"]["source"]["tag"] == "global_step3"
    assert held_steps(loop.run) == []


def test_a_failed_job_is_logged_and_keeps_its_files(loop, caplog):
    loop.save("global_step1", steps=[{"op": "drop", "match": "absent"}])
    assert loop.jobs() == [(1, "failed")]
    assert "step 1 is not converted (tensor_not_found)" in caplog.text
    assert held_steps(loop.run) == [1]


def test_holds_give_way_to_a_cap_or_a_full_disk(loop, monkeypatch, caplog):
    for step in (1, 2, 3):
        loop.save(f"global_step{step}", max_held=2)
    assert held_steps(loop.run) == [2, 3]
    shutil.rmtree(loop.run / "global_step2")  # only this hold takes space of its own
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    loop.save("global_step4")
    assert "step 2 is given up, since the disk is nearly full" in caplog.text
    assert loop.jobs() == [(3, "succeeded"), (4, "succeeded")]


def test_a_save_that_is_given_up_takes_its_staged_copy_along(loop, bucket, caplog):
    loop.save("global_step2", stage=f"{bucket.uri}/failed", steps=[{"op": "drop", "match": "absent"}])
    assert loop.jobs() == [(2, "failed")]
    loop.switch.up = False
    for step in (3, 4):
        loop.save(f"global_step{step}", max_held=2)
    assert "step 2 is given up, since max_held is 2" in caplog.text
    assert loop.jobs() == [(2, "failed"), (3, "succeeded"), (4, "succeeded")]
    assert bucket.names("failed") == []


def test_a_flush_names_a_hold_that_it_cannot_use(service, folder, caplog):
    (folder / HELD / "7-cut-short").mkdir(parents=True)
    flush(service, folder)
    assert "7-cut-short stays: it has no ticket" in caplog.text


def test_staging_takes_no_stranger_from_in_or_beside_the_save(loop, bucket):
    (loop.run / "global_step1/logs").mkdir(parents=True)
    for name in ("credentials.json", "global_step1/credentials.json", "global_step1/logs/credentials.pt"):
        (loop.run / name).write_text("{}")
    loop.save("global_step1", stage=f"{bucket.uri}/stage")
    wait_until(lambda: len(bucket.names("stage")) >= 5, "the upload")
    assert not [name for name in bucket.names("stage") if "credentials" in name]
    assert loop.jobs() == [(1, "succeeded")]
    assert bucket.names("stage") == []


@pytest.mark.parametrize(
    ("options", "logged"),
    [
        ({}, "for want of a tag"),
        ({"tag": "absent"}, "Nothing is at"),
        ({"tag": "x", "steps": [{"op": "?"}]}, "steps[0]"),
    ],
)
def test_the_function_logs_and_never_raises(loop, caplog, options, logged):
    loop.tell(**options)
    assert logged in caplog.text


def request_for_adapter(folder, config, **options):
    (folder / "adapter_config.json").write_text(json.dumps(config))
    training = Training(run="a", step=1, saved_at=0)
    return Template(options).request(Save(folder, 1), training, "/held", "/held/files", "key")["recipe"]


def test_an_adapters_base_is_found_or_given(tmp_path):
    on_hub = {"base_model_name_or_path": "owner/name", "revision": "v2"}
    assert request_for_adapter(tmp_path, on_hub)["source"] == "hf://owner/name@v2"
    given = request_for_adapter(tmp_path, on_hub, source={"base": "/b"}, steps=[{"op": "merge_lora", "scale": 0.5}])
    assert given["source"]["uri"] == "/b"
    assert [(step["adapter"]["uri"], step["scale"]) for step in given["steps"]] == [
        (f"/held/files/{tmp_path.name}", 0.5)
    ]
    assert request_for_adapter(tmp_path, on_hub, output={"format": "peft"})["steps"] == []
    with refused("source_not_found", "base"):
        request_for_adapter(tmp_path, {"base_model_name_or_path": None})

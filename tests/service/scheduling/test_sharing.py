"""One job on many workers, and over several attempts."""

import os
import shutil
import threading
from contextlib import suppress
from itertools import count
from multiprocessing import Pipe
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from sqlalchemy import update

from ckptforge import ConversionError
from ckptforge.ledger.database import Transaction
from ckptforge.ledger.leases import Ending
from ckptforge.ledger.shards import Shards
from ckptforge.ledger.tables import jobs, shards
from ckptforge.ledger.workers import Identity
from ckptforge.publication.audit import audit
from ckptforge.publication.shelf import Slot
from ckptforge.publication.target import Target
from ckptforge.scheduling.heartbeat import Heartbeat
from ckptforge.scheduling.housekeeping import Housekeeping
from ckptforge.schemas.progress import Progress
from ckptforge.storage import Storage
from ckptforge_workers import convert
from ckptforge_workers.runner import supervisor
from tests.support.checks import EXAMPLE, EXAMPLE_WEIGHTS, save_model
from tests.support.crew import Crew, Killed, edit_unnoticeably, killed_after, what_was_made
from tests.support.ledgers import CPU_WORKER, GPU_WORKER, add_job
from tests.support.synthetic_zero import layer_shapes, write_random_zero3
from tests.workers.steps.lora.models import llama, train

SHARDS = 4


@pytest.fixture
def zero(tmp_path):
    """Each rank's one partition feeds every shard."""
    write_random_zero3(tmp_path / "run", layer_shapes(SHARDS, 40_000), ranks=2, groups=1)
    return tmp_path / "run"


@pytest.fixture
def crew_for(tmp_path):
    def make(source, uri=tmp_path / "out", url=f"sqlite:///{tmp_path}/ledger.db", settings=(), output=(), **recipe):
        output = {"uri": uri, "max_shard_size": "15kB", **dict(output)}
        return Crew(url, {"source": source, "output": output, **recipe}, **dict(settings))

    return make


def assert_as_if_alone(crew, tmp_path):
    job = crew.job
    assert job.status == "succeeded", job.error
    alone = convert({**job.recipe, "output": {**job.recipe["output"], "uri": tmp_path / "alone"}})
    assert what_was_made(job.result) == what_was_made(alone)
    assert audit(job.recipe["output"]["uri"]).intact
    return alone


def assert_tidy(place):
    assert place.open_uploads() == []
    assert [name for name in place.contents() if name.startswith(".") or "in-progress" in name] == []


@pytest.mark.parametrize("verify", [[], ["readback"]])
def test_helpers_write_what_one_worker_would(crew_for, zero, place, verify, tmp_path):
    crew = crew_for(zero, place.uri, verify=verify)

    def help_unseen():
        assert not [name for name in place.contents() if name.startswith("model")]
        return crew.help()

    job = crew.attempt(help_unseen)
    alone = assert_as_if_alone(crew, tmp_path)
    assert (len(job.workers), crew.states()) == (SHARDS, ["spent"] * SHARDS)
    assert job.result.stats.bytes_read > alone.stats.bytes_read
    assert_tidy(place)


def test_what_the_pass_measures_reaches_the_manifest(crew_for, tmp_path):
    (model := llama()).save_pretrained(tmp_path / "base")
    train(model).save_pretrained(tmp_path / "adapter")
    steps = [{"op": "merge_lora", "adapter": tmp_path / "adapter"}, {"op": "quantize", "scheme": "fp8_dynamic"}]
    crew = crew_for(tmp_path / "base", steps=steps)
    job = crew.attempt(crew.help)
    assert_as_if_alone(crew, tmp_path)
    assert job.result.steps[0].details["relative_change"] > 0 < job.result.quantization.mean_relative_error


def test_a_helpers_warning_reaches_the_manifest(crew_for, tmp_path):
    source = save_model(tmp_path / "in", {"a": torch.ones(4000), "b": torch.full((4000,), torch.nan)})
    crew = crew_for(source, allow=["non_finite"])
    assert "b holds NaN" in crew.attempt(crew.help).result.warnings[-1]


def test_the_forward_check_finds_shards_wherever_they_are_staged(crew_for):
    assert crew_for(EXAMPLE, verify=["forward"]).attempt().status == "succeeded"


def _flip_a_bit(zero):
    file = next(zero.glob("*/*rank_1*optim_states.pt"))
    partition = torch.load(file)["optimizer_state_dict"]["fp32_flat_groups"][0].numpy().tobytes()
    data = bytearray(file.read_bytes())
    data[data.index(partition) + len(partition) // 8 * 4] ^= 1
    file.write_bytes(data)


def test_a_flipped_bit_is_found_though_no_worker_reads_the_whole_partition(crew_for, zero, tmp_path):
    _flip_a_bit(zero)
    crew = crew_for(zero)
    job = crew.attempt(crew.help)
    assert (job.error.code, crew.events("left")) == ("corrupt_checkpoint", [])
    assert list((tmp_path / "out").glob("*")) == []


def test_a_later_attempt_keeps_what_is_stored(crew_for, zero, place, database_url, tmp_path):
    crew = crew_for(zero, place.uri, database_url)
    job = crew.attempt(killed_after(SHARDS - 1))
    assert (job.status, crew.states().count("stored")) == ("queued", SHARDS - 1)
    assert job.progress.bytes_done == sum(shard.size for shard in crew.ledger.requests.shards(job.id).data[:-1])
    crew.ledger.workers.check_in(CPU_WORKER)
    rival = add_job(crew.ledger, place.uri)
    assert job.id in crew.ledger.requests.get(rival).waiting_reason
    assert crew.attempt(killed_after(1)).workers == ["worker-1", "worker-2"]
    assert_as_if_alone(crew, tmp_path)
    assert crew.events("resumed")[0].startswith(f"{SHARDS - 1} of {SHARDS} shards")
    assert_tidy(place)


def test_the_old_model_stays_until_a_replace_that_was_resumed_is_whole(crew_for, zero, place):
    convert({"source": EXAMPLE, "output": {"uri": place.uri, "max_shard_size": "15kB"}})
    old = place.contents()
    crew = crew_for(zero, place.uri, output={"if_exists": "replace"})
    crew.attempt(killed_after(2, then=crew.help))
    assert old.items() <= place.contents().items()
    assert crew.attempt(killed_after(1)).status == "succeeded"
    assert audit(place.uri).intact
    assert_tidy(place)


def test_a_helper_goes_on_while_the_job_changes_hands(crew_for, zero, place, tmp_path):
    crew = crew_for(zero, place.uri)
    crew.attempt(killed_after(0))
    lease = crew.ledger.leases.claim(CPU_WORKER)
    crew.help(lambda: crew.ledger.leases.release(lease, Ending(spared=True)))
    assert crew.states().count("stored") == 1
    crew.attempt(killed_after(SHARDS - 1))
    assert_as_if_alone(crew, tmp_path)


def test_helpers_and_later_attempts_keep_to_the_save_that_was_chosen(crew_for, zero):
    crew = crew_for(zero)
    crew.attempt(killed_after(1, then=lambda: (zero / "latest").write_text("global_step2")))
    job = crew.attempt(crew.help)
    assert (job.result.recipe["source"]["tag"], len(job.workers)) == ("global_step1", SHARDS)


def test_a_trainers_folder_is_shared_though_only_the_first_plan_looks_at_its_whole_model(crew_for, tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "checkpoint-3")
    save_model(source, {name: -tensor for name, tensor in load_file(EXAMPLE_WEIGHTS).items()})
    crew = crew_for(source, allow=["masters_differ"])
    crew.attempt(killed_after(1))
    job = crew.attempt(crew.help)
    assert (len(job.workers), len(crew.events("resumed"))) == (len(crew.states()), 1)
    assert sorted(job.result.warnings) == sorted(convert({**job.recipe, "output": tmp_path / "alone"}).warnings)
    assert any(warning.startswith("masters_differ") for warning in job.result.warnings)


def test_helpers_and_later_attempts_keep_to_the_adapter_that_was_chosen(crew_for, tmp_path):
    (model := llama()).save_pretrained(tmp_path / "base")
    train(model).save_pretrained(first := tmp_path / "run/checkpoint-1")
    steps = [{"op": "merge_lora", "adapter": {"uri": first.parent, "checkpoint": "latest"}}]
    crew = crew_for(tmp_path / "base", steps=steps)
    crew.attempt(killed_after(1, then=lambda: (shutil.copytree(first, first.with_name("checkpoint-2")), crew.help())))
    result = crew.attempt().result
    assert (crew.events("left"), len(crew.events("resumed"))) == ([], 1)
    assert result.recipe["steps"][0]["adapter"]["checkpoint"] == 1
    assert not [file for file in result.sources if "checkpoint-2" in file.uri]


def test_a_trainers_folder_that_was_saved_over_between_attempts_is_checked_again(crew_for, tmp_path):
    source = save_model(shutil.copytree(EXAMPLE, tmp_path / "checkpoint-3"), load_file(EXAMPLE_WEIGHTS))
    crew = crew_for(source)
    assert crew.attempt(killed_after(1)).status == "queued"
    save_model(source, {name: -tensor for name, tensor in load_file(EXAMPLE_WEIGHTS).items()})
    assert "masters_differ" in crew.attempt().error.message
    assert list((tmp_path / "out").glob("*")) == []


def test_an_attempt_that_starts_over_keeps_the_first_plans_warnings(crew_for, tmp_path, monkeypatch):
    source = shutil.copytree(EXAMPLE, tmp_path / "checkpoint-3")
    save_model(source, {name: -tensor for name, tensor in load_file(EXAMPLE_WEIGHTS).items()})
    crew = crew_for(source, allow=["masters_differ"])
    crew.attempt(killed_after(1))
    monkeypatch.setattr("ckptforge_workers.engine.blueprint.answerer", lambda: b"another version")
    crew.attempt(killed_after(1))
    assert any(warning.startswith("masters_differ") for warning in crew.attempt().result.warnings)


def test_a_helper_that_writes_its_own_shard_again_tells_again_what_it_found(crew_for, zero):
    _flip_a_bit(zero)
    crew, takes, hand_ins = crew_for(zero), count(), count()

    def lose_the_first_receipt():
        if next(hand_ins) == 0:
            with crew.ledger.database.writing() as transaction:
                in_hand = update(shards).where(shards.c.state == "running")
                transaction.execute(in_hand.values(state="queued", writer=None))

    job = crew.attempt(lambda: next(takes) or crew.help(lose_the_first_receipt, shards=2))
    assert job.error.code == "corrupt_checkpoint"


def test_the_shard_of_a_lost_helper_is_written_again(crew_for, zero, place, database_url, tmp_path):
    crew, takes = crew_for(zero, place.uri, database_url), count()

    def lose_the_helper():
        crew.ledger.helpers.leave(crew.shift, None)

    job = crew.attempt(lambda: next(takes) or crew.help(lose_the_helper))
    assert (job.workers, len(crew.events("reassigned"))) == (["worker-1"], 1)
    assert_as_if_alone(crew, tmp_path)
    assert_tidy(place)


@pytest.mark.parametrize("wakes", ["before the commit", "after it"])
def test_a_frozen_helper_that_wakes_changes_nothing(crew_for, zero, place, tmp_path, wakes):
    crew, frozen = crew_for(zero, place.uri), []

    def freeze_in_mid_shard():
        shift = crew.ledger.helpers.claim(GPU_WORKER)
        [slot] = Shards(crew.ledger.database, shift, GPU_WORKER).take(1).values()
        frozen.append(Slot(**slot).join(Target(place.uri, Storage()), 100, 2**24))
        frozen[0].write(memoryview(b"stale"))
        crew.ledger.helpers.leave(shift, None)

    def wake():
        with suppress(ConversionError):
            frozen[0].write(memoryview(b"bytes"))
            frozen[0].finish()
            frozen[0].wait()

    def before_take():
        if not frozen:
            freeze_in_mid_shard()
        elif wakes == "before the commit" and crew.states().count("stored") == SHARDS - 1:
            wake()
        return True

    crew.attempt(before_take)
    if wakes == "after it":
        wake()
    assert len(crew.events("reassigned")) == 1
    assert_as_if_alone(crew, tmp_path)
    assert_tidy(place)


def _swap_content(source, crew, monkeypatch):
    """As `cp -p` can."""
    file = source / "model.safetensors"
    before, other = file.stat(), save_model(source.with_name("other"), _weights(2))
    shutil.copyfile(other / file.name, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def _change_arithmetic(source, crew, monkeypatch):
    monkeypatch.setattr("ckptforge_workers.engine.conversion.arithmetic_of", lambda device: "a GPU")


def _weights(value):
    return {name: torch.full((4000,), float(value)) for name in "abc"}


@pytest.mark.parametrize("change", [_swap_content, _change_arithmetic])
def test_nothing_is_mixed_with_shards_that_might_differ(crew_for, tmp_path, monkeypatch, change):
    source = save_model(tmp_path / "in", _weights(1))
    crew = crew_for(source, steps=[{"op": "average", "others": [save_model(tmp_path / "b", _weights(5))]}])
    crew.attempt(killed_after(2, then=lambda: (change(source, crew, monkeypatch), crew.help())))
    assert "might write other bytes" in crew.events("left")[0]
    assert crew.attempt().workers == ["worker-3"]
    assert_as_if_alone(crew, tmp_path)


@pytest.mark.parametrize("between", ["attempts", "helpers"])
def test_a_source_that_differs_only_between_its_samples_is_not_mixed(crew_for, tmp_path, between):
    source = save_model(tmp_path / "in", _weights(1))
    crew, takes = crew_for(source), count()
    if between == "attempts":
        crew.attempt(killed_after(1, then=lambda: edit_unnoticeably(source)))
        job = crew.attempt()
    else:
        job = crew.attempt(lambda: (next(takes) == 1 and edit_unnoticeably(source)) or crew.help())
    assert (job.status, job.error.code) == ("failed", "source_changed")
    assert list((tmp_path / "out").glob("*")) == []


@pytest.mark.parametrize("touch", ["chmod", "link"])
def test_a_source_that_was_only_touched_costs_no_shard(crew_for, zero, tmp_path, touch):
    crew, file = crew_for(zero), next(zero.glob("*/*optim_states.pt"))
    crew.attempt(killed_after(SHARDS - 1))
    file.chmod(0o400) if touch == "chmod" else os.link(file, tmp_path / "link")
    assert crew.attempt(killed_after(1)).workers == ["worker-1", "worker-2"]
    assert_as_if_alone(crew, tmp_path)


def test_any_device_may_help_with_a_job_that_only_moves_and_rounds(crew_for, zero, monkeypatch):
    crew = crew_for(zero, output={"dtype": "bf16"})
    job = crew.attempt(lambda: _change_arithmetic(zero, crew, monkeypatch) or crew.help())
    assert (job.status, crew.events("left")) == ("succeeded", [])


def test_a_worker_that_does_not_see_the_folder_declines(crew_for, zero, tmp_path):
    crew, takes = crew_for(zero), count()

    def help_from_another_disk():
        (tmp_path / "out").rename(tmp_path / "elsewhere")
        crew.help()
        (tmp_path / "elsewhere").rename(tmp_path / "out")
        return True

    assert crew.attempt(lambda: next(takes) or help_from_another_disk()).workers == ["worker-1"]
    assert "does not see" in crew.events("left")[0]


def test_only_attempts_without_headway_count(crew_for, zero, place):
    crew = crew_for(zero, place.uri, settings={"max_attempts": 2})
    assert [crew.attempt(killed_after(shards)).status for shards in (1, 1, 0, 1, 0)] == ["queued"] * 4 + ["failed"]
    assert (place.contents(), place.open_uploads(), crew.states()) == ({}, [], [])


@pytest.mark.parametrize("when", ["running", "between attempts", "while the worker clears up"])
def test_a_cancel_removes_what_was_stored(crew_for, zero, place, when, monkeypatch):
    crew = crew_for(zero, place.uri)
    leases = crew.ledger.leases

    def cancel():
        crew.ledger.requests.cancel(crew.job_id)

    if when == "while the worker clears up":
        monkeypatch.setattr(leases, "will_resume", lambda *_: cancel() or True)
    crew.attempt(killed_after(2, then=cancel if when == "running" else lambda: None))
    housekeeping = Housekeeping(crew.settings, crew.ledger, None, threading.Event())
    if when == "between attempts":
        cancel()
        add_job(crew.ledger, place.uri)
        assert leases.claim(CPU_WORKER) is None  # it would meet the marker, and fail
        housekeeping._conclude_lost(leases.take_over_expired())
    elif when != "running":
        housekeeping.clean_leftovers()
    assert (crew.job.status, place.contents(), place.open_uploads()) == ("canceled", {}, [])


def test_one_progress_figure_and_who_writes_what(crew_for, zero, database_url):
    crew = crew_for(zero, url=database_url)
    ledger = crew.ledger
    crew.attempt(killed_after(1))
    lease, size = ledger.leases.claim(CPU_WORKER), crew.job.progress.bytes_done

    def look():
        ledger.helpers.renew(crew.shift, Progress("writing", 500, 10**13))
        for own in (0, 10**6):  # however long apart, these show a pace and leave over a second
            ledger.leases.renew(lease, Progress("writing", own, 10**13))
        job, shard = crew.job, ledger.requests.shards(crew.job_id).data[1]
        assert (job.progress.bytes_done, job.workers) == (size + 10**6 + 500, ["worker-1", "worker-2"])
        assert (job.seconds_left > 0, shard.state, shard.worker) == (True, "running", "worker-2")
        ledger.workers.check_in(Identity("worker-2", "host", "cpu", "x86_64"))
        assert [(worker.job_id, worker.files) for worker in ledger.workers.show().data] == [(job.id, [shard.name])]
        raise Killed

    with pytest.raises(Killed):
        crew.help(look)


def test_idle_workers_are_called_until_they_have_declined(crew_for, zero, database_url):
    crew = crew_for(zero, url=database_url)
    ledger = crew.ledger
    crew.attempt(killed_after(0))
    ledger.leases.claim(Identity("holder", "host", "cpu", "x86_64"))
    ledger.workers.check_in(CPU_WORKER)
    assert ledger.workers.unanswered() == ["auto"]
    shift = ledger.helpers.claim(CPU_WORKER)
    assert ledger.workers.unanswered() == []
    ledger.helpers.leave(shift, ConversionError("source_not_found", "Not on this machine."))
    assert (ledger.workers.unanswered(), ledger.helpers.claim(CPU_WORKER)) == ([], None)
    assert ledger.helpers.renew(shift) == "lost"


def test_a_helper_leaves_for_a_job_that_no_idle_worker_has_taken(crew_for, zero, monkeypatch):
    monkeypatch.setattr("ckptforge.ledger.shards._PASSED_OVER_SECONDS", 0)
    crew = crew_for(zero)
    crew.attempt(killed_after(1, then=lambda: (add_job(crew.ledger), crew.help())))
    assert (len(crew.events("joined")), crew.states().count("stored")) == (1, 1)


def test_one_helper_drops_its_shards_for_a_job_that_has_waited_long(crew_for, zero, database_url, monkeypatch):
    monkeypatch.setattr(Transaction, "now", 1000)  # or a slow machine would make the job wait long by itself
    crew = crew_for(zero, url=database_url)
    ledger = crew.ledger
    crew.attempt(killed_after(0))
    ledger.leases.claim(Identity("holder", "host", "cpu", "x86_64"))
    shifts = []
    for worker in (CPU_WORKER, GPU_WORKER):
        ledger.workers.check_in(worker)
        shifts.append(ledger.helpers.claim(worker))
    waiting = add_job(ledger)
    assert [ledger.helpers.renew(shift) for shift in shifts] == ["held", "held"]
    with ledger.database.writing() as transaction:
        transaction.execute(update(jobs).where(jobs.c.id == waiting).values(due_at=transaction.now - 60))
    assert [ledger.helpers.renew(shift) for shift in shifts * 2] == ["lost", "held"] * 2
    assert (ledger.leases.claim(CPU_WORKER).job_id, len(crew.events("left"))) == (waiting, 1)


def test_a_helper_whose_process_is_stuck_leaves(crew_for, zero, monkeypatch):
    monkeypatch.setattr(supervisor, "_STUCK_SECONDS", 0)
    crew = crew_for(zero)
    crew.attempt(killed_after(0))
    crew.ledger.leases.claim(CPU_WORKER)
    shift, (silent, _other_end) = crew.ledger.helpers.claim(GPU_WORKER), Pipe()
    heartbeat = Heartbeat(crew.ledger.helpers.renew, shift, 30)
    ending = supervisor._watch(SimpleNamespace(pipe=silent), shift, heartbeat, threading.Event())
    assert "no further" in ending.error.message

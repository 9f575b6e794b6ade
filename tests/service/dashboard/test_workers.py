"""Running jobs, and the workers that have them."""

import re
import time
from dataclasses import replace

from playwright.sync_api import expect

from ckptforge.ledger.shards import Shards
from ckptforge.ledger.tables import jobs, workers
from ckptforge.schemas.progress import Progress
from tests.service.dashboard.visitor import on_both_screens
from tests.support.ledgers import GPU_WORKER

pytestmark = on_both_screens
HELPER = replace(GPU_WORKER, id="gpu-helper", device="cuda:0")
GB = 10**9


def test_reading_has_a_percent_and_a_silent_worker_is_told_of(service, tiny, visit):
    job_id = service.submit({"source": tiny})
    with service.holding(job_id) as lease:
        user = visit(service, "new")
        user.page.clock.set_system_time(time.time() + 3600)  # the user's clock is not the service's
        user.go(f"jobs/{job_id}")
        for share, text in {0.375: "Reading 37%", 1: "Planning"}.items():
            service.ledger.leases.renew(lease, Progress("reading", 0, 0, share))
            service.rewrite(jobs, job_id, heard_at=time.time() + 600)  # however slow the browser is
            user.catch_up()
            user.sees(text)
            user.sees_status("Running")

        service.rewrite(jobs, job_id, heard_at=time.time() - 120)
        service.rewrite(workers, GPU_WORKER.id, seen_at=time.time() - 120)
        user.catch_up()
        user.sees_status("Stalled")
        user.sees(re.compile("No word from its worker for 2 min.*the job is tried again"))
        user.press("Workers")
        user.sees("Silent for 2 min")


def test_two_workers_on_one_host_are_told_apart_with_their_files(service, tiny, user):
    job_id, ledger = service.submit({"source": tiny}), service.ledger
    names = [f"model-{number}.safetensors" for number in range(4)]
    with service.holding(job_id) as lease:
        holder = Shards(ledger.database, lease, GPU_WORKER)
        holder.post("digest", {}, dict.fromkeys(names, GB), {})
        holder.offer({name: {"slot": name} for name in names})
        holder.hand_in({name: {} for name in holder.take(1)})
        holder.take(1)
        ledger.workers.check_in(HELPER)
        Shards(ledger.database, shift := ledger.helpers.claim(HELPER), HELPER).take(1)
        ledger.helpers.renew(shift, Progress("writing", GB // 2, 4 * GB))
        ledger.leases.renew(lease, Progress("writing", 3 * GB // 2, 4 * GB))
        service.rewrite(jobs, job_id, bytes_per_second=GB / 45, heard_at=time.time() + 600)

        user.go("workers")
        expect(user.card(HELPER.host).get_by_role("listitem")).to_have_text(
            [
                re.compile(f"^gpu-worker.*cuda:1.*/tinyWriting 50%.*Writing{names[1]}$"),
                re.compile(f"^gpu-helper.*cuda:0.*Helps with.*Writing 50%.*Writing{names[2]}$"),
            ]
        )
        user.page.get_by_role("link", name="/tiny").last.click()
        expect(user.card("Files by worker")).to_contain_text("1 of 4 stored")
        expect(user.card("Files by worker").get_by_role("listitem")).to_have_text(
            [f"gpu-helperWriting{names[2]}", f"gpu-workerWriting{names[1]}Stored 1 file, 1.0 GB{names[0]}"]
        )
        user.sees("Writing 50%1 min 30 s left2.0 GB of 4.0 GB22.2 MB/s")
        ledger.workers.check_out(HELPER)

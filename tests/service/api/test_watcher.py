import asyncio
import threading

import httpx
from sqlalchemy import event

from ckptforge.ledger.database import LedgerUnavailable
from tests.support.ledgers import add_job
from tests.support.servers import wait_until


def test_waiting_clients_share_one_look_and_each_gets_its_own_job(open_api, database_url, monkeypatch):
    monkeypatch.setattr("ckptforge.api.watcher._AFTER_FAULT_SECONDS", 0)
    app = open_api(database_url=database_url).app
    ledger, watcher, queries = app.state.service.ledger, app.state.service.watcher, []
    ids = [add_job(ledger) for _ in range(10)]
    count_ended, looks = ledger.requests.count_ended, []

    def look():
        looks.append(len(queries))
        if len(looks) == 2:
            raise LedgerUnavailable(OSError())
        return count_ended()

    async def until(condition):
        await asyncio.to_thread(wait_until, condition, "the watcher")

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:

            def wait(job_id, seconds):
                return asyncio.create_task(http.get(f"/v1/jobs/{job_id}", headers={"Prefer": f"wait={seconds}"}))

            waiting = [wait(job_id, 60) for job_id in ids * 3]
            await until(lambda: sum(map(len, list(watcher._waiting.values()))) == len(waiting))
            start = len(looks) + 5
            await until(lambda: len(looks) > start + 3)
            assert looks[start + 3] - looks[start] == 3  # one query a look
            assert (await wait(ids[0], 1)).json()["status"] == "queued"
            waiting.pop().cancel()
            for job_id in ids:
                ledger.requests.cancel(job_id)
            replies = [reply.json() for reply in await asyncio.gather(*waiting)]
            assert [(job["id"], job["status"]) for job in replies] == [(job, "canceled") for job in (ids * 3)[:-1]]

    monkeypatch.setattr(ledger.requests, "count_ended", look)
    event.listen(ledger.database.engine, "before_cursor_execute", lambda *_: queries.append(None))
    asyncio.run(main())
    wait_until(lambda: "watcher" not in {thread.name for thread in threading.enumerate()}, "the watcher to end")
    assert watcher._waiting == {}

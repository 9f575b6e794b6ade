"""What stands behind the browser: the API in a thread, whose jobs run when a test says so, and a proxy."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import uvicorn
from safetensors.torch import save_file
from sqlalchemy import update

from ckptforge.api.app import create_app
from ckptforge.api.keys_file import add_key
from ckptforge.errors import ConversionError
from ckptforge.ledger import Ledger
from ckptforge.ledger.leases import Ending
from ckptforge.publication.marker import Fence
from ckptforge.recipe import Recipe
from ckptforge.settings import Settings
from ckptforge.storage.roots import NamedKey
from ckptforge_workers.engine.conversion import RunOptions, plan, prepare
from tests.service.dashboard.visitor import EXAMPLE
from tests.support.crew import convert_unshared
from tests.support.ledgers import CPU_WORKER, GPU_WORKER
from tests.support.servers import wait_until
from tests.support.service import Service, http_client


class Stage(Service):
    def __init__(self, folder, owners=(), **settings):
        super().__init__(folder, lease_seconds=600, **settings)  # no lease ends while a slow browser looks
        self.settings = Settings.from_environment(self.environment)
        roots = [str(folder), EXAMPLE, "s3://"]
        self.keys = {name: add_key(self.settings.keys_path, NamedKey(name, roots, roots)) for name in owners}

    def __enter__(self):
        self.ledger = Ledger(self.settings)
        self._app = create_app(self.settings)
        self.start_api()
        return self

    def start_api(self):
        self._server = uvicorn.Server(uvicorn.Config(self._app, port=self.port, log_config=None, access_log=False))
        self._thread = threading.Thread(target=self._server.run, daemon=True)
        self._thread.start()
        wait_until(lambda: self._server.started, "the API")

    def stop_api(self):
        self._server.should_exit = True
        self._thread.join()

    def work(self):
        """Runs every job that waits for a CPU."""
        while lease := self.ledger.leases.claim(CPU_WORKER):
            recipe, fence = Recipe.parse(lease.recipe), Fence(lease.job_id, lease.claim)
            options = RunOptions(2**24, "cpu", self.settings.storage(lease.key), fence=fence)
            try:
                outcome = plan(prepare(recipe, options)) if lease.dry_run else convert_unshared(recipe, options)
                self.ledger.leases.release(lease, Ending(outcome.model_dump(mode="json")))
            except ConversionError as error:
                self.ledger.leases.release(lease, Ending(error=error))

    def run(self, recipe, **request):
        job_id = self.submit(recipe, **request)
        self.work()
        return self.job(job_id)

    @contextmanager
    def holding(self, job_id, worker=GPU_WORKER):
        """The test stands for a worker that has this job, and reports what it likes under the lease."""
        self.ledger.workers.check_in(worker)
        lease = self.ledger.leases.claim(worker)
        assert lease.job_id == job_id
        try:
            yield lease
        finally:
            self.ledger.requests.cancel(job_id)
            self.ledger.leases.release(lease, Ending())
            self.ledger.workers.check_out(worker)

    def rewrite(self, table, row_id, **values):
        """For the times that a test cannot wait for."""
        with self.ledger.database.writing() as transaction:
            transaction.execute(update(table).where(table.c.id == row_id).values(values))

    def cancel_the_rest(self):
        for job in self.get("/v1/jobs", status="queued", limit=200)["data"]:
            self.ledger.requests.cancel(job["id"])

    def __exit__(self, *_):
        self.stop_api()
        super().__exit__()


@contextmanager
def behind_prefix(service, prefix):
    """Gives the address of a proxy that strips the prefix, and knows nothing outside it."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            if not self.path.startswith(f"{prefix}/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = upstream.request(self.command, self.path[len(prefix) :], headers=dict(self.headers), content=body)
            self.send_response_only(reply.status_code)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = do_DELETE = relay

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 64

    with http_client(base_url=service.url) as upstream, Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        proxy.shutdown()


def save_adapter(folder, strength, layer="layer"):
    """It adds `strength` to every value of a 4 by 4 weight."""
    factors = {"A": torch.ones(1, 4), "B": torch.full((4, 1), strength)}
    folder.mkdir(parents=True)
    named = {f"base_model.model.{layer}.lora_{name}.weight": factor for name, factor in factors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": [layer]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)

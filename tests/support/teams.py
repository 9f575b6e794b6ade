"""A service in this process with named keys, and runs for them to convert."""

from functools import partial

import httpx
import torch
from fastapi.testclient import TestClient

from ckptforge import Client
from ckptforge.api.app import create_app
from ckptforge.api.keys_file import add_key
from ckptforge.settings import Settings
from ckptforge.storage.roots import NamedKey
from tests.support.checks import save_model
from tests.support.ledgers import run_next_job

URL = "http://127.0.0.1:8000"


class Team:
    """Alice and Bob each have a folder, and share a third. `ops` is an admin, and `unnamed` is in API_KEYS."""

    def __init__(self, folder, **settings):
        self.folder = folder
        self.settings = Settings.checked({"home": folder / "home", "api_keys": "unnamed", **settings})
        self.keys = {"unnamed": "unnamed"}
        self.add("ops", admin=True)
        self.app = create_app(self.settings)
        self.ledger = self.app.state.service.ledger
        self.run_next_job = partial(run_next_job, self.ledger, self.settings)
        for name in ("alice", "bob"):
            roots = [str(folder / name), str(folder / "shared")]
            self.add(name, roots, roots)

    def add(self, name, *roots, **rights):
        self.keys[name] = add_key(self.settings.keys_path, NamedKey(name, *roots, **rights))

    def __getitem__(self, name):
        headers = {"Authorization": f"Bearer {self.keys[name]}"} if name else {}
        return TestClient(self.app, base_url=URL, headers=headers, follow_redirects=False)

    def client(self, name):
        def answer(request):
            reply = self[None].request(
                request.method, str(request.url), headers=request.headers.raw, content=request.read()
            )
            return httpx.Response(reply.status_code, headers=reply.headers.raw, stream=httpx.ByteStream(reply.content))

        return Client(URL, self.keys[name], retry_seconds=0, transport=httpx.MockTransport(answer))

    def submit(self, name, source, output=None, route="/v1/jobs", headers=None, **fields):
        recipe = {"source": source if isinstance(source, dict) else str(source), "output": output and str(output)}
        return self[name].post(route, json={"recipe": recipe, **fields}, headers=headers)


def weights_at(step):
    return {"weight": torch.full((2,), float(step))}


def save_run(folder, steps):
    for step in steps:
        save_model(folder / f"checkpoint-{step}", weights_at(step))
    return folder

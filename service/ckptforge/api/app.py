"""The server: its routes, the dashboard, and the work that goes on beside them."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from ckptforge.api import batches, dashboard, files, jobs, listing, operations, outputs, problems, shares
from ckptforge.api.openapi import describe
from ckptforge.api.service import Service
from ckptforge.ledger import Ledger
from ckptforge.scheduling.broker import Broker
from ckptforge.scheduling.housekeeping import Housekeeping, repeat
from ckptforge.settings import Settings
from ckptforge.version import __version__
from ckptforge.webhooks.addresses import AddressPolicy
from ckptforge.webhooks.sender import Sender


def create_app(settings: Settings) -> FastAPI:
    ledger = Ledger(settings)
    ledger.database.migrate()
    app = FastAPI(
        title="ckptforge",
        summary="Convert and migrate model checkpoints of any size in fixed memory.",
        version=__version__,
        lifespan=_background_work,
        docs_url=None,  # both pages would load scripts from another site
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = Service(settings, ledger, Broker(settings))
    for routes in (jobs, listing, batches, files, outputs, shares, operations, dashboard):
        app.include_router(routes.router)
    problems.install(app)
    app.add_middleware(_ignoring_final_slash)
    app.openapi = partial(describe, app)  # type: ignore[method-assign]
    return app


def _ignoring_final_slash(app: ASGIApp) -> ASGIApp:
    """In place of a redirect, which curl takes for success and does not follow."""

    async def routed(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").startswith("/v1/"):
            scope = {**scope, "path": scope["path"].rstrip("/")}
        await app(scope, receive, send)

    return routed


@asynccontextmanager
async def _background_work(app: FastAPI) -> AsyncIterator[None]:
    service: Service = app.state.service
    settings, stopping, sending = service.settings, threading.Event(), None
    Housekeeping(settings, service.ledger, service.broker, stopping).start()
    repeat(service.ledger.search.index.catch_up, 2, stopping)  # so that a search seldom has to
    if settings.webhook_secret:
        secret, policy = settings.webhook_secret.get_secret_value(), AddressPolicy(settings.webhook_hosts)
        sending = asyncio.create_task(Sender(service.ledger.deliveries, secret, policy).run())
    try:
        yield
    finally:
        stopping.set()
        if sending:
            sending.cancel()

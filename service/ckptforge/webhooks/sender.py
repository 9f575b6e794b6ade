"""Sends what the outbox holds, until each webhook is accepted or its tries run out."""

import asyncio
import json
import logging
import random
import socket
from collections.abc import Awaitable, Callable
from functools import cached_property
from ssl import SSLContext

import httpx

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import LedgerUnavailable
from ckptforge.ledger.deliveries import Deliveries, Delivery
from ckptforge.schemas.signatures import signed_headers
from ckptforge.version import __version__
from ckptforge.webhooks.addresses import AddressPolicy

log = logging.getLogger(__name__)
RETRY_DELAYS = (2, 10, 60, 300, 1800, 7200, 18_000, 36_000)
_TRY_SECONDS = 20
_AT_ONCE = 32

Resolver = Callable[[str], Awaitable[list[str]]]


async def _resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


class Sender:
    def __init__(
        self,
        deliveries: Deliveries,
        secret: str,
        policy: AddressPolicy,
        resolve: Resolver = _resolve,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._deliveries, self._secret, self._policy = deliveries, secret, policy
        self._resolve, self._transport = resolve, transport

    async def run(self) -> None:
        sending: set[asyncio.Task[None]] = set()
        while True:
            sending = {task for task in sending if not task.done()}
            try:
                due = await asyncio.to_thread(self._deliveries.take_due, _AT_ONCE - len(sending), 2 * _TRY_SECONDS)
                sending |= {asyncio.create_task(self.deliver(delivery)) for delivery in due}
            except LedgerUnavailable:
                pass
            except Exception:
                log.exception("Could not read the outbox.")
            await asyncio.sleep(0.25)

    async def deliver(self, delivery: Delivery) -> None:
        outcome, what = await self._try(delivery)
        again_in = None
        if outcome == "retrying" and delivery.tries <= len(RETRY_DELAYS):
            again_in = RETRY_DELAYS[delivery.tries - 1] * random.uniform(0.75, 1.25)
            what += f" Trying again in {again_in:.0f} s."
        elif outcome != "delivered":
            outcome, what = "failed", f"{what} It will not be sent again."
        try:
            await asyncio.to_thread(
                self._deliveries.record, delivery, outcome, f"Try {delivery.tries}: {what}", again_in
            )
        except LedgerUnavailable as error:
            log.warning("%s", error, extra={"job_id": delivery.job.id})

    async def _try(self, delivery: Delivery) -> tuple[str, str]:
        """Messages name only the host, since the rest of the URL may hold a token."""
        url = httpx.URL(delivery.url)
        try:
            async with asyncio.timeout(_TRY_SECONDS):
                status = await self._post(url, delivery)
        except ConversionError as refusal:
            return "failed", refusal.message
        except (httpx.HTTPError, OSError, UnicodeError) as error:
            return "retrying", f"{url.host} could not be reached ({type(error).__name__})."
        except Exception as error:  # uncounted, the try would be repeated for ever; its text may quote the URL
            return "retrying", f"The webhook to {url.host} could not be sent ({type(error).__name__})."
        outcome = "delivered" if 200 <= status < 300 else "failed" if status == 410 else "retrying"
        return outcome, f"{url.host} answered {status}." + (" Redirects are not followed." * (300 <= status < 400))

    async def _post(self, url: httpx.URL, delivery: Delivery) -> int:
        host = url.raw_host.decode()
        addresses = await self._resolve(host)
        for address in addresses:
            self._policy.require(url.host, address)
        job = delivery.job.model_dump(mode="json")
        is_plan = delivery.job.dry_run and delivery.job.status == "succeeded"  # nothing was written to deploy
        kind = "planned" if is_plan else delivery.job.status
        body = json.dumps({"type": f"job.{kind}", "timestamp": job["finished_at"], "data": job}).encode()
        headers = signed_headers(self._secret, f"msg_{job['id'].removeprefix('job_')}", body)
        headers |= {"Host": url.netloc.decode(), "Content-Type": "application/json"}
        headers |= {"User-Agent": f"ckptforge/{__version__}"}
        # The checked address is dialled, not the name: a second lookup could give another answer.
        timeout = httpx.Timeout(_TRY_SECONDS, connect=5)
        failure: Exception = OSError("no address")
        async with httpx.AsyncClient(transport=self._transport, verify=self._tls, trust_env=False) as client:
            for address in addresses:
                request = client.build_request(
                    "POST", url.copy_with(host=address), content=body, headers=headers, timeout=timeout
                )
                request.extensions["sni_hostname"] = host
                try:
                    reply = await client.send(request, stream=True)
                    await reply.aclose()
                    return reply.status_code
                except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                    failure = error
        raise failure

    @cached_property
    def _tls(self) -> SSLContext:
        return httpx.create_ssl_context()

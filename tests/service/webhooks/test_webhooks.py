"""The resolver and the transport are fakes, so that nothing here dials any address."""

import asyncio
import base64

import httpx
import pytest
from standardwebhooks import Webhook

from ckptforge import verify_webhook
from ckptforge.ledger.tables import outbox
from ckptforge.webhooks.addresses import AddressPolicy
from ckptforge.webhooks.sender import RETRY_DELAYS, Sender
from tests.support.checks import EXAMPLE
from tests.support.ledgers import add_job, run_next_job

SECRET = "whsec_" + base64.b64encode(b"k" * 32).decode()
URL = "https://hooks.example:8443/in?token=hunter2"
PUBLIC = "93.184.215.14"


class Delivering:
    def __init__(self, ledger, statuses=(), addresses=(PUBLIC,), listed=()):
        self.ledger, self.requests, statuses = ledger, [], iter(statuses)
        self.job_id = add_job(ledger, webhook_url=URL)
        ledger.requests.cancel(self.job_id)

        def answer(request):
            self.requests.append(request)
            status = next(statuses, 200)
            if isinstance(status, Exception):
                raise status
            return httpx.Response(status, headers={"Location": "https://elsewhere.example/"})

        async def resolve(host):
            return list(addresses)

        self.sender = Sender(ledger.deliveries, SECRET, AddressPolicy(listed), resolve, httpx.MockTransport(answer))

    def until_settled(self):
        while due := self.ledger.deliveries.take_due(5, 60):
            assert self.ledger.deliveries.take_due(5, 60) == []
            asyncio.run(self.sender.deliver(*due))
            assert self.ledger.deliveries.take_due(5, 60) == []
            with self.ledger.database.writing() as transaction:
                transaction.execute(outbox.update().values(due_at=0))
        events = self.ledger.requests.events(self.job_id, 2, 100).data
        assert "hunter2" not in str(events) + self.ledger.requests.get(self.job_id).model_dump_json()
        return [event.type.removeprefix("webhook_") for event in events]


@pytest.fixture(autouse=True)
def _no_try_falls_due_by_itself(monkeypatch):
    monkeypatch.setattr("ckptforge.webhooks.sender.RETRY_DELAYS", [1000 * delay for delay in RETRY_DELAYS])


@pytest.fixture
def ledger(api):
    return api.app.state.service.ledger


def test_a_webhook_is_signed_and_sent_until_accepted(open_ledger):
    delivering = Delivering(open_ledger(), [500, httpx.ConnectError(URL), 302])
    assert delivering.until_settled() == ["retrying"] * 3 + ["delivered"]
    for request in delivering.requests:
        body = Webhook(SECRET).verify(request.content, dict(request.headers))
        assert (body["type"], body["data"]["id"]) == ("job.canceled", delivering.job_id)
        assert str(request.url) == f"https://{PUBLIC}:8443/in?token=hunter2"
        assert (request.headers["host"], request.extensions["sni_hostname"]) == ("hooks.example:8443", "hooks.example")
    assert len({request.headers["webhook-id"] for request in delivering.requests}) == 1


@pytest.mark.parametrize(("dry_run", "kind"), [(True, "job.planned"), (False, "job.succeeded")])
def test_only_a_job_that_wrote_its_output_says_that_it_succeeded(open_api, dry_run, kind):
    api = open_api(webhook_secret=SECRET)
    service = api.app.state.service
    delivering = Delivering(service.ledger)
    delivering.until_settled()
    api.post("/v1/jobs", json={"recipe": {"source": str(EXAMPLE)}, "webhook_url": URL, "dry_run": dry_run})
    run_next_job(service.ledger, service.settings)
    delivering.until_settled()
    request = delivering.requests[-1]
    assert verify_webhook(request.content, request.headers, SECRET).type == kind


def test_tries_end_on_gone_or_when_they_run_out(ledger):
    assert Delivering(ledger, [410]).until_settled() == ["failed"]
    assert Delivering(ledger, [503] * 99).until_settled() == ["retrying"] * len(RETRY_DELAYS) + ["failed"]


def test_an_unforeseen_fault_counts_as_a_try(ledger):
    assert Delivering(ledger, [RuntimeError(URL)]).until_settled() == ["retrying", "delivered"]


def test_private_addresses_are_never_dialled(ledger):
    for address in (
        *("127.0.0.1", "10.1.2.3", "192.168.0.1", "169.254.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "192.0.0.192"),
        *("::1", "::", "fd00::1", "fe80::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::1", "ff02::1"),
    ):
        delivering = Delivering(ledger, addresses=[PUBLIC, address])
        assert (delivering.until_settled(), delivering.requests) == (["failed"], []), address


@pytest.mark.parametrize("listed", ["Hooks.Example", "10.1.2.3", "10.0.0.0/8"])
def test_a_listed_private_host_is_reached(ledger, listed):
    assert Delivering(ledger, addresses=["10.1.2.3"], listed=[listed]).until_settled() == ["delivered"]


@pytest.mark.parametrize(
    ("secret", "url", "status"),
    [
        (SECRET, URL, 202),
        (None, URL, 422),
        (SECRET, "ftp://hooks.example/", 422),
        (SECRET, "https://user:hunter2@hooks.example/", 422),
        (SECRET, "http://localhost/", 403),
        (SECRET, "http://10.0.0.1/", 403),
    ],
)
def test_what_can_be_refused_at_submission_is(open_api, secret, url, status):
    request = {"recipe": {"source": str(EXAMPLE)}, "webhook_url": url}
    reply = open_api(webhook_secret=secret).post("/v1/jobs", json=request)
    assert reply.status_code == status
    assert "hunter2" not in reply.text

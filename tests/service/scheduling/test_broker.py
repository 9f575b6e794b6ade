"""No test here connects to a broker."""

import signal
import ssl

import pytest
from celery.worker import state
from kombu import Connection
from kombu.utils import functional

from ckptforge.scheduling.broker import Broker
from ckptforge.settings import Settings
from ckptforge_workers.runner.consumer import QuietWorker, SteadyConsumer
from tests.support.checks import refused


def connection(url):
    return Broker(Settings.checked({"broker_url": url})).app.connection_for_write()


@pytest.mark.parametrize("password", ["hunter2/a", "hunter2#a", "hunter2?a", "1/hunter2", "1?hunter2", "[hunter2"])
def test_a_password_that_breaks_the_url_is_not_shown(password):
    with refused("invalid_setting", "CKPTFORGE_BROKER_URL", "Percent-encode") as caught:
        connection(f"redis://:{password}@127.0.0.1:1/0")
    assert "hunter2" not in caught.value.message
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("query", "wanted"),
    [("", ssl.CERT_REQUIRED), ("?ssl_ca_certs=ca.pem", ssl.CERT_REQUIRED), ("?ssl_cert_reqs=none", ssl.CERT_NONE)],
)
def test_tls_checks_the_certificate_unless_told_not_to(query, wanted):
    assert connection(f"rediss://:a%2Fb@127.0.0.1:1/0{query}").ssl["ssl_cert_reqs"] == wanted


def test_another_programs_broker_is_not_used(monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "redis://127.0.0.1:2/0")
    assert connection("redis://127.0.0.1:1/0").port == 1


def test_a_worker_looks_for_its_broker_every_second_and_complains_once(monkeypatch, caplog):
    slept, tries, broker = [], [], Connection("memory://")

    def connect():
        if len(slept) < 100:
            raise broker.recoverable_connection_errors[0]()

    monkeypatch.setattr(broker, "_connection_factory", connect)
    monkeypatch.setattr(functional, "sleep", slept.append)
    monkeypatch.setattr(broker, "maybe_switch_next", lambda: tries.append(sum(slept)))
    SteadyConsumer.ensure_connected(None, broker)
    assert tries == list(range(len(tries))) != [0]
    assert len(caplog.records) == 1


def test_every_signal_asks_for_the_same_silent_stop(monkeypatch, capfd):
    handlers, worker = {}, object.__new__(QuietWorker)
    with monkeypatch.context() as patch:
        patch.setattr(signal, "signal", handlers.__setitem__)
        worker.install_platform_tweaks(worker)
    for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
        monkeypatch.setattr(state, "should_stop", None)
        handlers[number](number, None)
        assert state.should_stop == 0
    assert capfd.readouterr() == ("", "")

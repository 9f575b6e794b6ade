"""Notifies workers through Celery that work may be waiting. A message that is lost or repeated changes nothing."""

import fcntl
import logging
import re
import sqlite3
import threading
import time
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from celery import Celery
from kombu import Queue, transport
from kombu.transport.sqlalchemy import Transport

from ckptforge.errors import ConversionError
from ckptforge.ledger.database import make_folder, use_write_ahead_log
from ckptforge.settings import Settings

log = logging.getLogger(__name__)
TASK = "ckptforge.run_waiting_jobs"
POLL_SECONDS = 0.02
_EMBEDDED = "ckptforge"


class EmbeddedTransport(Transport):
    _glancing: sqlite3.Connection | None = None

    def drain_events(self, connection: Any, timeout: float | None = None, **_: Any) -> None:
        """One look, not a second of them: a worker acknowledges between calls, and takes no message until it has."""
        try:
            if not self._may_have_messages():
                raise TimeoutError
            super().drain_events(connection, timeout=0)
        except TimeoutError:
            time.sleep(POLL_SECONDS)
            raise

    def _may_have_messages(self) -> bool:
        """kombu's own look takes a write lock and several queries, too much to repeat all day."""
        try:
            if self._glancing is None:
                assert self.client
                self._glancing = sqlite3.connect(str(self.client.hostname).removeprefix("sqlite:///"))
            return bool(self._glancing.execute("SELECT 1 FROM kombu_message WHERE visible = 1 LIMIT 1").fetchall())
        except sqlite3.Error:
            return True


transport.TRANSPORT_ALIASES[_EMBEDDED] = f"{__name__}:EmbeddedTransport"


def queue_name(device: str) -> str:
    return f"ckptforge.{device}"


def _redis_url(text: str) -> str:
    """Checked here, because kombu's errors quote the part that it cannot parse, which is often the password."""
    try:
        url = urlsplit(text)
        is_valid = url.hostname and url.port != 0 and re.fullmatch("/?[0-9]*", url.path)
    except ValueError:
        is_valid = False
    if not (is_valid and text.startswith(("redis://", "rediss://"))) or "@" in url.query or "#" in text:
        message = "CKPTFORGE_BROKER_URL must be unset, or like redis://:PASSWORD@host:6379/0 or rediss://."
        raise ConversionError("invalid_setting", f"{message} Percent-encode any / ? # or @ in the password.")
    if url.scheme == "rediss" and "ssl_cert_reqs=" not in url.query:  # kombu would accept any certificate
        return f"{text.rstrip('?')}{'&' if url.query else '?'}ssl_cert_reqs=required"
    return text


class Broker:
    def __init__(self, settings: Settings) -> None:
        self._file = None if settings.broker_url else settings.home / "broker.db"
        given = settings.broker_url
        url = _redis_url(given.get_secret_value()) if given else f"{_EMBEDDED}+sqlite:///{self._file}"
        self.app = Celery("ckptforge", broker=url, set_as_current=False)
        self.app.conf.update(
            broker_read_url=url,  # or CELERY_BROKER_URL, set for some other program, would win
            broker_write_url=url,
            task_queues=[
                Queue(queue_name(device), routing_key=queue_name(device)) for device in ("auto", "cpu", "cuda")
            ],
            task_default_queue=queue_name("auto"),
            task_ignore_result=True,
            worker_prefetch_multiplier=1,
            worker_enable_remote_control=False,
            worker_hijack_root_logger=False,
            broker_connection_retry_on_startup=True,
        )
        # Either way, a busy worker must not hold a message that an idle one could act on.
        if self._file:
            self.app.conf.task_acks_late = True
            self._create_embedded()
        else:
            self.app.conf.worker_disable_prefetch = True
            # It applies only to late acknowledgement, so it cancels nothing. Unset, it warns at every outage.
            self.app.conf.worker_cancel_long_running_tasks_on_connection_loss = True
            timeouts = {"socket_timeout": 5, "socket_connect_timeout": 5, "socket_keepalive": True}
            self.app.conf.broker_transport_options = timeouts
        self._lock = threading.Lock()
        self._pending: set[str] = set()
        self._notifying = False
        self.reachable = True

    def _create_embedded(self) -> None:
        assert self._file
        make_folder(self._file.parent)
        with self._file.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # kombu creates its tables and queues without guarding against a race
            with closing(sqlite3.connect(self._file)) as database:
                use_write_ahead_log(database)
            with self.app.connection_for_write() as connection:
                for queue in self.app.conf.task_queues:
                    queue(connection.default_channel).declare()

    def notify(self, device: str) -> None:
        """Returns at once: a broker that is down or frozen must not hold up a request."""
        with self._lock:
            self._pending.add(device)
            if not self._notifying:
                self._notifying = True
                threading.Thread(target=self._notify_pending, name="notify", daemon=True).start()

    def _notify_pending(self) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    self._notifying = False
                    return
                device = self._pending.pop()
            try:
                self.app.send_task(TASK, queue=queue_name(device), retry=False)
                self.reachable = True
            except Exception as error:
                if self.reachable:
                    log.warning("The broker cannot be reached (%s). Jobs wait for it.", type(error).__name__)
                self.reachable = False

    def answers(self) -> bool:
        try:
            with self.app.connection_for_write(connect_timeout=2) as connection:
                connection.ensure_connection(max_retries=0)
        except Exception:
            return False
        return True

    def prune(self) -> None:
        """The embedded transport keeps delivered messages, and slows down as they pile up."""
        if self._file:
            with closing(sqlite3.connect(self._file, timeout=30)) as database, database:
                database.execute("DELETE FROM kombu_message WHERE visible = 0")

"""Connections, transactions and migrations, alike on SQLite and PostgreSQL."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Executable, Table, create_engine, event, exc, make_url, text
from sqlalchemy.dialects import postgresql, sqlite

from ckptforge.errors import ConversionError

_MIGRATION_LOCK = 0x636B7074
_BUSY_SECONDS = 30


class LedgerUnavailable(ConversionError):
    """Says only what kind of fault it was: a driver's own message can quote the URL or a job's values."""

    def __init__(self, error: Exception) -> None:
        kind = type(getattr(error, "orig", None) or error).__name__
        super().__init__("unavailable", f"The ledger's database cannot be reached ({kind}). Try again shortly.", True)


@dataclass
class Transaction:
    connection: Connection
    after_commit: list[Callable[[], None]] = field(default_factory=list)

    @cached_property
    def now(self) -> float:
        if self.connection.dialect.name == "sqlite":
            return time.time()
        return float(self.connection.execute(text("SELECT extract(epoch FROM clock_timestamp())")).scalar_one())

    def execute(self, statement: Any, rows: list[dict[str, Any]] | None = None) -> Any:
        return self.connection.execute(statement, rows)

    def take_turn(self, lock: int) -> None:
        """Until this transaction ends, others that ask for this lock wait. SQLite's writers always do."""
        if self.connection.dialect.name == "postgresql":
            self.execute(text(f"SELECT pg_advisory_xact_lock({lock})"))

    def upsert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        return sqlite.insert(table) if self.connection.dialect.name == "sqlite" else postgresql.insert(table)


class Database:
    def __init__(self, url: str) -> None:
        self.engine = _make_engine(url)

    @contextmanager
    def reading(self) -> Iterator[Transaction]:
        try:
            with self.engine.connect() as connection:
                yield Transaction(connection)
        except (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError) as error:
            raise LedgerUnavailable(error) from None

    @contextmanager
    def writing(self) -> Iterator[Transaction]:
        with self.reading() as transaction:
            if self.engine.dialect.name == "sqlite":  # it has no row locks, so writers take turns from the start
                transaction.connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield transaction
            transaction.connection.commit()
        for action in transaction.after_commit:
            action()

    def finds(self, glance: Executable) -> bool:
        """For chores that mostly have nothing to do. A query that is built once and needs no clock costs far less."""
        with self.reading() as transaction:
            return bool(transaction.execute(glance).scalar_one())

    def migrate(self) -> None:
        """Bring the tables up to date. Processes that start together take turns."""
        try:
            self._migrate()
        except exc.DBAPIError as error:
            message = f"The ledger cannot be set up in CKPTFORGE_DATABASE_URL ({type(error.orig).__name__})."
            advice = "Check the URL, and that its user may create tables."
            raise ConversionError("invalid_setting", f"{message} {advice}") from None

    def _migrate(self) -> None:
        from alembic import command, config, util

        setup = config.Config()
        setup.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with self.writing() as transaction:
            if self.engine.dialect.name == "postgresql":
                transaction.execute(text("SET LOCAL idle_in_transaction_session_timeout = '10min'"))
            transaction.take_turn(_MIGRATION_LOCK)
            setup.attributes["connection"] = transaction.connection
            try:
                command.upgrade(setup, "head")
            except util.CommandError as error:
                message = f"The ledger was written by a newer ckptforge ({error}). Upgrade this one."
                raise ConversionError("invalid_setting", message) from error


def _make_engine(url: str) -> Engine:
    try:
        address = make_url(url.replace("postgres://", "postgresql://", 1))
    except (exc.ArgumentError, ValueError):
        raise ConversionError("invalid_setting", "CKPTFORGE_DATABASE_URL is not a database URL.") from None
    if address.get_backend_name() == "sqlite" and address.database not in (None, "", ":memory:"):
        make_folder(Path(str(address.database)).parent)
        engine = create_engine(address, hide_parameters=True, max_overflow=-1, connect_args={"timeout": _BUSY_SECONDS})
        event.listen(engine, "connect", _prepare_sqlite)
        return engine
    if address.get_backend_name() != "postgresql":
        raise ConversionError("invalid_setting", "CKPTFORGE_DATABASE_URL must be sqlite:///FILE or postgresql://.")
    try:
        defaults = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
        options = {name: value for name, value in defaults.items() if name not in address.query}
        address = address.set(drivername="postgresql+psycopg")
        engine = create_engine(address, hide_parameters=True, pool_pre_ping=True, connect_args=options)
    except ImportError:
        raise ConversionError("invalid_setting", "PostgreSQL needs ckptforge's `postgres` extra.") from None
    event.listen(engine, "connect", _prepare_postgresql)
    return engine


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConversionError("invalid_setting", f"Could not create {folder}: {error.strerror}.") from error


def _prepare_postgresql(connection: Any, _: object) -> None:
    # A process that freezes in a transaction must not keep its job's row locked.
    connection.execute("SET idle_in_transaction_session_timeout = '10s'")
    connection.commit()


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None
    connection.execute("PRAGMA foreign_keys = ON")
    use_write_ahead_log(connection)


def use_write_ahead_log(connection: sqlite3.Connection) -> None:
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:  # on a new file, this one statement does not wait its turn
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)

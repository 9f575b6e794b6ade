"""The holding folder, where a checkpoint outlives its rotation until its job has succeeded.

Each hold is a folder with the files and a ticket. The ticket is written last and is all that a later process needs.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError, model_validator

from ckptforge.hooks.live import Files
from ckptforge.hooks.saves import Save, Stamp
from ckptforge.storage.file_names import is_weights

FILES = "files"
_TICKET = "ticket.json"


class Ticket(BaseModel):
    version: int = 2
    key: str  # the job's idempotency key
    step: int | str
    rank: int
    created: float
    stamps: dict[str, Stamp] = {}  # the files that this node holds
    stage: str | None = None
    expected: list[str] = []  # the files of all nodes
    request: dict[str, Any] | None = None  # on the one node that submits

    @model_validator(mode="after")
    def _from_version_1(self) -> Self:
        """Those name no run. With their time, at least, they cannot take the place of a later save."""
        if self.version == 1 and self.request:
            saved_at = datetime.fromtimestamp(self.created, UTC).isoformat()
            self.request["recipe"]["training"] = {"run": "unknown", "step": self.step, "saved_at": saved_at}
        return self


@dataclass(frozen=True)
class Hold:
    folder: Path
    ticket: Ticket

    @property
    def files(self) -> Path:
        return self.folder / FILES

    @classmethod
    def make(cls, folder: Path, save: Save, names: Iterable[str], added: Files, ticket: Ticket) -> "Hold":
        if earlier := cls.read(folder):  # the same save, reported again
            return earlier
        shutil.rmtree(folder, ignore_errors=True)
        try:
            folder.mkdir(parents=True)
            stamps = {}
            for name in names:
                kept = folder / FILES / name
                kept.parent.mkdir(parents=True, exist_ok=True)
                if name in added:
                    kept.write_bytes(added[name])
                else:
                    is_large = save.is_part(name) and is_weights(kept.name)
                    _keep(save.path.parent / name, kept, link=save.is_written_once and is_large)
                stamps[name] = Stamp.of(kept)
            ticket = ticket.model_copy(update={"stamps": stamps})
            (folder / _TICKET).touch(0o600)  # a webhook's URL may hold a token
            (folder / _TICKET).write_text(ticket.model_dump_json(indent=2), encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return cls(folder, ticket)

    @classmethod
    def read(cls, folder: Path) -> "Hold | None":
        try:
            return cls(folder, Ticket.model_validate_json((folder / _TICKET).read_bytes()))
        except (OSError, ValidationError):
            return None

    def exists(self) -> bool:
        return (self.folder / _TICKET).exists()

    def present(self) -> dict[str, os.stat_result]:
        """A file that has been staged is here no more."""
        found = {}
        for name in self.ticket.stamps:
            with suppress(FileNotFoundError):
                found[name] = (self.files / name).stat()
        return found

    def damage(self) -> str | None:
        """What has happened to its files, if anything."""
        stamps = self.ticket.stamps
        if any((status.st_mtime_ns, status.st_size) != stamps[name] for name, status in self.present().items()):
            return "written over by a later save"
        return None if self.exists() else "removed"

    def detach(self) -> None:
        """Turn links into copies. Their times are kept, so a job that is reading them notices nothing."""
        for name, status in self.present().items():
            if status.st_nlink > 1:
                shutil.copy2(self.files / name, self.folder / "copy")
                (self.folder / "copy").replace(self.files / name)

    def remove(self) -> None:
        (self.folder / _TICKET).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


def _keep(original: Path, kept: Path, *, link: bool) -> None:
    if link:
        with suppress(OSError):  # not every file system has hard links
            kept.hardlink_to(original.resolve())
            return
    shutil.copy2(original, kept)


def holds_in(holding: Path) -> list[Hold]:
    """Oldest first."""
    found = filter(None, map(Hold.read, holding.glob("*")))
    return sorted(found, key=lambda hold: hold.ticket.created)


def in_the_way(
    holding: Path, rank: int, save_bytes: int, most: int | None, failed: Collection[Path]
) -> Iterator[tuple[Hold, str]]:
    """The holds to give up before they fill the disk, and why. The `failed` go first, then the oldest."""
    earlier = [hold for hold in holds_in(holding) if hold.ticket.rank == rank][:-1]
    for number, hold in enumerate(sorted(earlier, key=lambda hold: hold.folder not in failed)):
        own = (name for name, status in hold.present().items() if status.st_nlink == 1)
        frees_space = any(is_weights(Path(name).name) for name in own)
        if most is not None and len(earlier) - number >= most:
            yield hold, f"max_held is {most}"
        elif frees_space and shutil.disk_usage(holding).free < 2 * save_bytes:
            yield hold, "the disk is nearly full"

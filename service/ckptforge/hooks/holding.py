"""The holding folder, where a checkpoint outlives its rotation until its job has succeeded.

Each hold is a folder with the files and a ticket. The ticket is written last and is all that a later process needs.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ckptforge.hooks.faults import log
from ckptforge.hooks.saves import Save, Stamp

FOLDER_NAME = "_ckptforge_held"  # the Trainer's push_to_hub leaves out what starts with an underscore
_TICKET = "ticket.json"
_WEIGHTS = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".distcp")


class Ticket(BaseModel):
    version: int = 1
    key: str  # the job's idempotency key
    step: int | str
    rank: int
    created: float
    stamps: dict[str, Stamp] = {}  # the files that this node holds
    stage: str | None = None
    expected: list[str] = []  # the files of all nodes
    request: dict[str, Any] | None = None  # on the one node that submits


@dataclass(frozen=True)
class Hold:
    folder: Path
    ticket: Ticket

    @property
    def files(self) -> Path:
        return files_of(self.folder)

    @classmethod
    def make(cls, folder: Path, save: Save, names: Iterable[str], ticket: Ticket) -> "Hold":
        if earlier := cls.read(folder):  # the same save, reported again
            return earlier
        shutil.rmtree(folder, ignore_errors=True)
        try:
            folder.mkdir(parents=True)
            stamps = {}
            for name in names:
                kept = files_of(folder) / name
                _keep(save.root / name, kept, link=save.is_written_once and name.endswith(_WEIGHTS))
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

    def is_overwritten(self) -> bool:
        stamps = self.ticket.stamps
        return any((status.st_mtime_ns, status.st_size) != stamps[name] for name, status in self.present().items())

    def detach(self) -> None:
        """Turn links into copies. Their times are kept, so a job that is reading them notices nothing."""
        for name, status in self.present().items():
            if status.st_nlink > 1:
                shutil.copy2(self.files / name, self.folder / "copy")
                (self.folder / "copy").replace(self.files / name)

    def remove(self) -> None:
        (self.folder / _TICKET).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


def files_of(hold_folder: Path) -> Path:
    return hold_folder / "files"


def _keep(original: Path, kept: Path, *, link: bool) -> None:
    kept.parent.mkdir(parents=True, exist_ok=True)
    if link:
        with suppress(OSError):  # not every file system has hard links
            kept.hardlink_to(original.resolve())
            return
    shutil.copy2(original, kept)


def holds_in(holding: Path) -> list[Hold]:
    """Oldest first."""
    found = filter(None, map(Hold.read, holding.glob("*")))
    return sorted(found, key=lambda hold: hold.ticket.created)


def make_room(holding: Path, rank: int, save_bytes: int, most: int | None) -> None:
    """Give up the oldest holds rather than let them fill the disk, which would end the training run."""
    earlier = [hold for hold in holds_in(holding) if hold.ticket.rank == rank][:-1]
    for number, hold in enumerate(earlier):
        frees_space = any(status.st_nlink == 1 for name, status in hold.present().items() if name.endswith(_WEIGHTS))
        if most is not None and len(earlier) - number >= most:
            reason = f"max_held is {most}"
        elif frees_space and shutil.disk_usage(holding).free < 2 * save_bytes:
            reason = "the disk is nearly full"
        else:
            continue
        log.error("ckptforge: step %s is given up, since %s.", hold.ticket.step, reason)
        hold.remove()

"""What one save consists of, and the way to find its files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ckptforge.client.inputs import checkpoint_files, side_files
from ckptforge.hooks.live import Files, LiveModel
from ckptforge.hooks.runs import Run
from ckptforge.storage.file_names import is_weights

_MOST_BYTES_BESIDE = 64 * 2**20
_NEWEST = 2**63


class Stamp(NamedTuple):
    modified: int
    size: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_mtime_ns, status.st_size)


def versions_in(save_folders: Iterable[Path]) -> dict[Path, int]:
    return {path: _version(path) for folder in save_folders if folder.is_dir() for path in checkpoint_files(folder)}


def _version(path: Path) -> int:
    """A copy may keep its original's modification time, and a hold's link moves the change time of weights."""
    return path.stat().st_mtime_ns if is_weights(path.name) else path.stat().st_ctime_ns


@dataclass(frozen=True)
class Contents:
    """What one node has of a save, by name relative to the folder that the save is in."""

    saved: dict[str, Stamp] = field(default_factory=dict)
    added: Files = field(default_factory=dict)  # from the live model, which outranks any node's file of that name

    def stamps(self) -> dict[str, Stamp]:
        return self.saved | {name: Stamp(_NEWEST, len(content)) for name, content in self.added.items()}


@dataclass(frozen=True)
class Save:
    path: Path  # the file or folder that was written
    step: int | str
    run: Run | None = None  # None where only the saves in its folder can tell
    live: LiveModel | None = None
    described_beside: bool = False  # the config and tokenizer, if any, are in the folder above
    chosen_at: int | None = None  # when the run took an old save for its model again, in nanoseconds
    earlier: dict[Path, int] = field(default_factory=dict, compare=False)  # the versions that an earlier run left

    @property
    def described_in(self) -> Path:
        return self.path.parent if self.described_beside else self.path

    @property
    def is_written_once(self) -> bool:
        """`best.ckpt` or a constant tag is rewritten in place, and a hard link to it would change along with it."""
        return isinstance(self.step, int) and self.step in map(int, re.findall("[0-9]+", self.path.name))

    def is_part(self, name: str) -> bool:
        """Whether a file makes the save what it is. One beside it may change meanwhile."""
        return name.partition("/")[0] == self.path.name

    def contents(self, *, with_live: bool) -> Contents:
        if not self.path.exists():
            return Contents()
        paths = checkpoint_files(self.path) if self.path.is_dir() else [self.path]
        paths = [path for path in paths if path not in self.earlier or self.earlier[path] != _version(path)]
        if self.described_beside:
            paths += [path for path in side_files(self.path.parent) if path.stat().st_size <= _MOST_BYTES_BESIDE]
        added: Files = {}
        if self.live and with_live:
            present = [path.relative_to(self.described_in).as_posix() for path in paths]
            added = self.live.files(self.described_in, present, is_own_folder=not self.described_beside)
        return Contents(
            {self._name(path): Stamp.of(path) for path in paths},
            {self._name(self.described_in / name): content for name, content in added.items()},
        )

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path.parent).as_posix()

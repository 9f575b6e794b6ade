"""What one save consists of, and the way to find its files."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ckptforge.client.staging import files_under
from ckptforge.side_files import SIDE_FILE

_MOST_BYTES_BESIDE = 64 * 2**20


def _describes_model(name: str) -> bool:
    """A save may lie in any folder, so of its neighbours only those that a job would read come along."""
    return name == "adapter_config.json" or SIDE_FILE.fullmatch(name) is not None


class Stamp(NamedTuple):
    modified: int
    size: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_mtime_ns, status.st_size)


@dataclass(frozen=True)
class Save:
    path: Path  # the file or folder that was written
    step: int | str
    described_beside: bool = False  # the config and tokenizer, if any, are in the folder above
    resumed: bool = False

    @property
    def root(self) -> Path:
        return self.path.parent if self.described_beside else self.path

    @property
    def is_written_once(self) -> bool:
        """`best.ckpt` or a constant tag is rewritten in place, and a hard link to it would change along with it."""
        return isinstance(self.step, int) and self.step in map(int, re.findall("[0-9]+", self.path.name))

    def files(self) -> dict[str, Stamp]:
        """What this node can see of it, by name relative to `root`."""
        if not self.path.exists():
            return {}
        paths = list(files_under(self.path)) if self.path.is_dir() else [self.path]
        if self.described_beside:
            beside = (path for path in self.root.iterdir() if _describes_model(path.name) and path.is_file())
            paths += [path for path in beside if path.stat().st_size <= _MOST_BYTES_BESIDE]
        return {path.relative_to(self.root).as_posix(): Stamp.of(path) for path in paths}

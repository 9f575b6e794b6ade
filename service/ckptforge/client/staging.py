"""Copies of local checkpoints in a bucket, for workers that cannot see the disk."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from ckptforge import locations
from ckptforge.errors import ConversionError
from ckptforge.integrity import chunks
from ckptforge.storage import Storage
from ckptforge.storage.store import Entry

_MEMORY = 64 * 2**20
# A Trainer's own state, which no reader takes for weights. DeepSpeed's optimizer files hold the master weights.
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.(pt|pth|bin)")


def checked_stage(stage: str) -> str:
    uri = locations.normalize(stage)
    if locations.scheme(uri) != "s3":
        raise ConversionError("invalid_recipe", "A stage is a place in a bucket, such as s3://bucket/staging.")
    return uri


def is_training_state(name: str) -> bool:
    """For a name relative to the checkpoint's folder."""
    return bool(_TRAINING_STATE.fullmatch(name))


def files_under(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Links are followed. Hidden entries, such as .git, are left out, but for a distributed checkpoint's index."""
    if (real := os.path.realpath(folder)) in above:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") and path.name != ".metadata":
            continue
        if path.is_dir():
            yield from files_under(path, above | {real})
        elif path.is_file():
            yield path


class Stage:
    """One job's own folder in a bucket."""

    def __init__(self, uri: str, storage: Storage) -> None:
        self.uri = uri
        self._store = storage.writable_store(uri)

    def upload(self, local: Entry, name: str, on_sent: Callable[[int], object] = lambda _: None) -> None:
        """The object appears whole or not at all, and only if the file is still the version that `local` names."""
        upload = self._store.begin(locations.join(self.uri, name), local.size, uuid4().hex, _MEMORY)
        try:
            for chunk in chunks(Storage().open(local)):
                upload.write(memoryview(chunk))
                on_sent(len(chunk))
            upload.finish()
            upload.wait()
            upload.complete()
        except BaseException:
            upload.stop()
            with suppress(ConversionError):
                self._store.abort(upload.uri, upload.id)
            raise

    def names(self) -> set[str]:
        found, folders = set(), [self.uri]
        while folders:
            folder = folders.pop()
            if listing := self._store.children(folder):
                found |= {entry.uri.removeprefix(f"{self.uri}/") for entry in listing.files.values()}
                folders += [locations.join(folder, name) for name in listing.folders]
        return found

    def remove(self) -> None:
        for uri, upload_id in self._store.open_uploads(self.uri):
            self._store.abort(uri, upload_id)
        for name in self.names():
            self._store.delete(locations.join(self.uri, name))

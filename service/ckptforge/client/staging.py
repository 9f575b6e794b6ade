"""Copies of local checkpoints in a bucket, for workers that cannot see the disk."""

from collections.abc import Callable
from contextlib import suppress
from uuid import uuid4

from ckptforge.errors import ConversionError
from ckptforge.storage import Storage, copies, locations
from ckptforge.storage.reading import chunks
from ckptforge.storage.store import Entry

_MEMORY = 64 * 2**20


def checked_stage(stage: str) -> str:
    """The folder there in which each job gets its own."""
    uri = locations.normalize(stage)
    if locations.scheme(uri) != "s3":
        raise ConversionError("invalid_recipe", "A stage is a place in a bucket, such as s3://bucket/staging.")
    return locations.join(uri, copies.STAGED)


class Stage:
    """One job's own folder in a bucket."""

    def __init__(self, uri: str, storage: Storage) -> None:
        self.uri, self._store = uri, storage.writable_store(uri)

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
        return self._store.names_under(self.uri)

    def remove(self) -> None:
        self._store.delete_tree(self.uri)

"""The in-progress marker: who is writing an output, and all that another process needs to clean up after them."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self
from uuid import uuid4

import psutil
from pydantic import BaseModel, Field, ValidationError

from ckptforge.errors import ConversionError
from ckptforge.manifest import Manifest
from ckptforge.publication.target import Target
from ckptforge.storage.folder import FolderStore, staged_path


@dataclass(frozen=True)
class Authority:
    """The service job that an output is written for. Outside the service there is none."""

    job_id: str | None = None
    claim: int = 0  # grows each time the job changes hands, so that a stale holder cannot undo a newer one's work
    require: Callable[[], None] = lambda: None  # raises once this claim may no longer publish


class Marker(BaseModel):
    attempt: str = Field(pattern="^[0-9a-f]+$")
    job_id: str | None
    claim: int
    host: str
    pid: int
    process_started: float
    names: list[str]
    replaced: list[str] = Field(default_factory=list)
    upload_ids: dict[str, str] = Field(default_factory=dict)
    committing: bool = False  # files may be showing under their names

    @classmethod
    def of_this_process(cls, authority: Authority, names: list[str]) -> Self:
        return cls(
            attempt=uuid4().hex,
            job_id=authority.job_id,
            claim=authority.claim,
            host=socket.gethostname(),
            pid=os.getpid(),
            process_started=psutil.Process().create_time(),
            names=names,
        )

    @classmethod
    def find(cls, target: Target) -> Self | None:
        data = target.read(target.marker_name)
        try:
            return None if data is None else cls.model_validate_json(data)
        except ValidationError:
            message = f"{target.locate(target.marker_name)} is damaged. Delete it if nothing is writing there."
            raise ConversionError("output_exists", message) from None

    def store(self, target: Target, *, only_new: bool = False) -> None:
        target.store.put(target.locate(target.marker_name), self.model_dump_json().encode(), only_new=only_new)

    def yields_to(self, authority: Authority) -> bool:
        return self.job_id is not None and self.job_id == authority.job_id and self.claim <= authority.claim

    def writer_is_alive(self) -> bool | None:
        """None when the writer is on another machine."""
        if self.host != socket.gethostname():
            return None
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.process_started) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return True


def settle(target: Target, marker: Marker) -> None:
    """Leave a whole output or none, and make sure that the marker's writer can publish nothing more."""
    store = target.store
    if marker.committing and isinstance(store, FolderStore):
        _finish_renaming(target, marker, store)
    abort_uploads(target, marker)
    current = Marker.find(target)
    if current is None or current.attempt != marker.attempt:
        return  # another process got there first, and the names may belong to a newer attempt by now
    listed = {target.locate(name) for name in marker.names}
    for uri, upload_id in store.open_uploads(target.folder):
        if uri in listed:  # opened, but not yet recorded
            store.abort(uri, upload_id)
    if marker.committing and not store.stat(target.locate(target.manifest_name)):
        for name in dict.fromkeys(marker.names + marker.replaced):
            store.delete(target.locate(name))
    store.delete(target.locate(target.marker_name))


def abort_uploads(target: Target, marker: Marker) -> None:
    # The manifest first: once that cannot appear, nothing else that does is an output.
    for name in sorted(marker.upload_ids, key=lambda name: name != target.manifest_name):
        target.store.abort(target.locate(name), marker.upload_ids[name])


def _finish_renaming(target: Target, marker: Marker, store: FolderStore) -> None:
    """Every file was synced and verified before the first rename, so going on is safe, and going back is not."""
    manifest = target.locate(target.manifest_name)
    upload_id = marker.upload_ids.get(target.manifest_name)
    if upload_id is None or not staged_path(manifest, upload_id).exists():
        return
    store.delete(manifest)
    for name in set(marker.replaced) - set(marker.names):
        store.delete(target.locate(name))
    for name in marker.names:
        if name != target.manifest_name:
            store.resume(target.locate(name), upload_id)
    store.sync_folder(target.folder)
    store.resume(manifest, upload_id)
    store.sync_folder(target.folder)


def recover(target: Target, authority: Authority) -> Manifest | None:
    """Clean up after a job's earlier attempts, dead or only stale. Returns the manifest if one of them finished."""
    marker = Marker.find(target)
    if marker and marker.yields_to(authority):
        settle(target, marker)
    return published(target, authority.job_id)


def published(target: Target, job_id: str | None) -> Manifest | None:
    manifest = target.manifest()
    return manifest if manifest and manifest.job_id == job_id else None

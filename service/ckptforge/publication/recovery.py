"""Ending an attempt that will not go on: its commit is finished if it was decided on, and undone if it was not."""

from pathlib import PurePosixPath

from ckptforge.publication.barriers import hidden_folder
from ckptforge.publication.commit import Commit
from ckptforge.publication.errands import Errand
from ckptforge.publication.marker import Fence, Marker
from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import Manifest
from ckptforge.storage.folder import staged_path
from ckptforge.storage.store import Receipt


def recover(target: Target, fence: Fence) -> Manifest | None:
    """Clean up after a job's earlier attempts, dead or only stale. Returns the manifest if one of them finished."""
    for marker in Marker.find_all(target):
        if marker.yields_to(fence):
            settle(target, marker)
    return published(target, fence.job_id)


def published(target: Target, job_id: str | None) -> Manifest | None:
    manifest = target.manifest()
    return manifest if manifest and manifest.job_id == job_id else None


def settle(target: Target, marker: Marker) -> None:
    """Leave the old output or the new one, and make sure that the marker's writer can change nothing more."""
    record = target.record(marker.attempt, "commit")
    if record in marker.upload_ids:
        # The store decides between this abort and the writer's completion. After it, the answer cannot change.
        target.store.abort(target.locate(record), marker.upload_ids[record])
    if commit := Commit.find(target, marker.attempt):
        commit.carry_out(target)
    elif marker.committing:
        _settle_first_release(target, marker)
    _abort_uploads(target, marker)
    clear_away(target, marker)


def clear_away(target: Target, marker: Marker) -> None:
    """Remove an attempt's own files, once none of its uploads is wanted."""
    store = target.store
    store.delete(target.locate(target.record(marker.attempt, "commit")))
    listed = {target.locate(name) for name in marker.names}
    unrecorded = [upload for upload in store.open_uploads(target.folder) if upload[0] in listed]
    # In this order: an attempt stores its writer record before it opens an upload under a name that others use.
    present = target.file_names()
    if unrecorded and not marker.rivals(target, present):
        store.for_each(lambda upload: store.abort(*upload), unrecorded)
    for errand in Errand.find_all(target, present):
        if errand.commit == marker.attempt:
            errand.call_off(target)
    store.delete_tree(target.locate(hidden_folder(marker.attempt)))
    for folder in {str(PurePosixPath(name).parent) for name in marker.names if "/" in name}:
        store.remove_if_empty(target.locate(folder))
    shown = store.stat(target.locate(target.marker_name))
    if shown and marker.is_shown(target):
        store.delete(shown.uri, shown.version)
    store.delete(target.locate(target.record(marker.attempt, "writer")))


def _abort_uploads(target: Target, marker: Marker) -> None:
    target.store.for_each(
        lambda name: target.store.abort(target.locate(name), marker.upload_ids[name]), marker.upload_ids
    )


def _settle_first_release(target: Target, marker: Marker) -> None:
    """It removed the old manifest as its commit began, and did not record the parts of its uploads to a bucket."""
    store, manifest = target.store, target.manifest_name
    if store.commits_by == "completion":
        store.abort(target.locate(manifest), marker.upload_ids[manifest])
        if not store.stat(target.locate(manifest)) and marker.is_shown(target):
            _abort_uploads(target, marker)
            target.store.for_each(store.delete, map(target.locate, {*marker.names, *marker.replaced}))
        return
    receipts = {}
    for name, upload_id in marker.upload_ids.items():
        uri = target.locate(name)
        if entry := store.stat(str(staged_path(uri, upload_id))) or store.stat(uri):
            receipts[name] = Receipt(upload_id, entry.version)
    old = {name: entry.version for name in (*marker.replaced, manifest) if (entry := store.stat(target.locate(name)))}
    if staged_path(target.locate(manifest), marker.upload_ids[manifest]).exists():
        commit = Commit(attempt=marker.attempt, receipts=receipts, replaced=old)
        store.put(target.locate(target.record(marker.attempt, "commit")), commit.model_dump_json().encode())
        commit.carry_out(target)

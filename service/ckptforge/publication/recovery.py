"""Ending an attempt that will not go on: its commit is finished if it was decided on, and undone if it was not."""

from pathlib import PurePosixPath

from ckptforge.errors import ConversionError
from ckptforge.publication.barriers import hidden_folder
from ckptforge.publication.commit import Commit
from ckptforge.publication.errands import Errand
from ckptforge.publication.hub_commits import call_off
from ckptforge.publication.marker import Fence, Marker
from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import Manifest
from ckptforge.storage.folder import is_draft, staged_path
from ckptforge.storage.store import Receipt


def recover(target: Target, fence: Fence, *, sparing: bool = False, in_doubt: bool = False) -> Manifest | None:
    """Clean up after a job's earlier attempts, dead or only stale. Returns the manifest if one of them finished.

    `sparing` is for a job that goes on: an attempt with a shelf is only stopped, and the next takes over from it.
    `in_doubt` says that one fell silent with leave to publish, of which the Hub has no record.
    """
    if in_doubt and (branch := target.branch()):
        return call_off(target, branch, lambda manifest: manifest.job_id == fence.job_id)
    _remove_drafts(target, present := target.file_names())
    for marker in Marker.find_all(target, present):
        if marker.yields_to(fence) and not (sparing and marker.shelf and not stop(target, marker)):
            settle(target, marker)
    return published(target, fence.job_id)


def discard(target: Target, *, force: bool) -> bool:
    """Settle every attempt whose writer is known to have stopped. False if there was none."""
    markers = Marker.find_all(target)
    for marker in markers:
        alive = marker.author_is_alive()
        if marker.paused or (alive is False and not marker.job_id) or (force and not alive):
            continue
        advice = "Cancel it" if marker.job_id else "Stop it first" if alive else "If it has died, use --force"
        writer = "A job" if marker.job_id else marker.author
        raise ConversionError("output_exists", f"{writer} is writing {target.uri}. {advice}.")
    for marker in markers:
        settle(target, marker)
    return bool(markers)


def published(target: Target, job_id: str | None) -> Manifest | None:
    manifest = target.manifest()
    return manifest if manifest and manifest.job_id == job_id else None


def stop(target: Target, marker: Marker) -> Commit | None:
    """Make sure that the marker's writer decides on nothing more. Returns its commit, if it has decided already."""
    record = target.record(marker.attempt, "commit")
    if record in marker.upload_ids:
        # The store decides between this abort and the writer's completion. After it, the answer cannot change.
        target.store.abort(target.locate(record), marker.upload_ids[record])
    return Commit.find(target, marker.attempt)


def settle(target: Target, marker: Marker) -> None:
    """Leave the old output or the new one, and make sure that the marker's writer can change nothing more."""
    if commit := stop(target, marker):
        commit.drop_changed_uploads(target)
        commit.carry_out(target)
    elif marker.committing:
        _settle_first_release(target, marker)
    _abort_uploads(target, marker)
    clear_away(target, marker)
    for folder in PurePosixPath(target.locate(target.marker_name)).parents[: marker.new_folders]:
        target.store.remove_if_empty(str(folder))


def clear_away(target: Target, marker: Marker, *, is_published: bool = False) -> None:
    """Remove an attempt's own files, once none of its uploads is wanted."""
    store = target.store
    record = target.locate(target.record(marker.attempt, "commit"))
    store.delete(record)
    is_shelf_shared = _clear_shelf(target, marker, is_published)
    listed = {target.locate(name) for name in marker.names}
    unrecorded = [upload for upload in store.open_uploads(target.folder) if upload[0] in listed]
    # In this order: an attempt stores its writer record before it opens an upload under a name that others use.
    _remove_drafts(target, present := target.file_names())
    if marker.rivals(target, present):
        unrecorded = [upload for upload in unrecorded if upload[0] == record]
    store.for_each(lambda upload: store.abort(*upload), unrecorded)
    for errand in Errand.find_all(target, present):
        if errand.commit == marker.attempt:
            errand.call_off(target)
    store.delete_tree(target.locate(hidden_folder(marker.attempt)))
    for folder in sorted({folder for name in marker.names for folder in PurePosixPath(name).parents[:-1]})[::-1]:
        store.remove_if_empty(target.locate(str(folder)))
    marker.hide(target)
    store.delete(target.locate(target.record(marker.attempt, "writer")))
    if is_shelf_shared:  # the other marker may have been cleared at the same time, and have spared it for this one
        _clear_shelf(target, marker, is_published)


def _remove_drafts(target: Target, present: list[str]) -> None:
    """A process that was killed while it stored a record leaves one, and nothing lists it."""
    for name in filter(is_draft, present):
        target.store.delete(target.locate(name))


def _clear_shelf(target: Target, marker: Marker, is_published: bool) -> bool:
    """True if it stays for another marker."""
    if marker.shelf is None:
        return False
    shelves = (other.shelf for other in Marker.find_all(target) if other.attempt != marker.attempt)
    others = [shelf for shelf in shelves if shelf and shelf.id == marker.shelf.id]
    marker.shelf.clear(target, others, is_published=is_published)
    return bool(others)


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

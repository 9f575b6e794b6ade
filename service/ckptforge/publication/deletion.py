"""Deleting an output is a commit to nothing, so it meets writers, crashes and frozen processes as any commit does.

1. The deleter shows its marker and stores its writer record, and goes on only if it is alone.
2. It makes sure that each file is still the job's, and stores the commit record, which lists their versions.
3. An errand removes them in stages, of which none leaves a model that loads in part.

Whoever comes next finishes a deletion that was decided on, and forgets one that was not. On the Hub, one commit
does it all.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from ckptforge.errors import ConversionError
from ckptforge.publication.author import running_here
from ckptforge.publication.barriers import essential_first
from ckptforge.publication.commit import Commit
from ckptforge.publication.errands import Errand
from ckptforge.publication.hub_commits import has_own_card
from ckptforge.publication.marker import Marker
from ckptforge.publication.recovery import settle
from ckptforge.publication.survey import Survey, survey
from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import Manifest
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import MODEL_CARD, is_looked_for, leads_to_weights

if TYPE_CHECKING:
    from ckptforge.storage.hub_branch import Branch

_RECORD_MEMORY = 2**24


def delete_output(target: Target, written: Manifest) -> bool:
    """Safe to repeat. False if nothing was left to do."""
    state = survey(target, written, names=())
    if state.state == "replaced":
        raise refusal(state)
    if branch := target.branch():
        return target.storage.patience.retry(lambda: _delete_by_commit(target, branch, written))
    left = Marker.find_all(target)
    if state.state == "gone":
        left = [marker for marker in left if marker.deletes]  # the place may be another writer's by now
    for marker in left:
        if not _may_be_settled(marker, written):
            raise _busy(target)
        settle(target, marker)
    if state.state != "gone" and survey(target, written, names=()).state != "gone":
        _delete_alone(target, written)
    elif not left:
        return False
    if not target.single_file:
        target.store.remove_if_empty(target.folder)
    return True


def require_deletable(target: Target, written: Manifest, found: Survey) -> None:
    """As for a `replace`: weights that someone has saved there may need the files around them."""
    if target.manifest_name not in found.own or found.changed:
        raise refusal(found)
    names = {file.name for file in written.files}
    beside = [] if target.single_file else [name for name in target.file_names() if name not in names]
    if foreign := sorted(filter(is_looked_for, beside)):
        message = f"{target.uri} holds {listing(foreign)}, which this job did not write, and which may need its files."
        raise ConversionError("output_changed", f"{message} Nothing was deleted. Move that away first.")


def refusal(found: Survey) -> ConversionError:
    if found.state != "changed":
        return ConversionError("output_gone", f"{found} Nothing was deleted.")
    return ConversionError("output_changed", f"{found} Nothing was deleted. Remove it yourself if it is not needed.")


def _delete_by_commit(target: Target, branch: "Branch", written: Manifest) -> bool:
    parent = branch.head().commit
    found = survey(target, written, doubt="read")
    if found.state == "gone":
        return False
    require_deletable(target, written, found)
    card = [MODEL_CARD] if has_own_card(target, written) else []
    branch.commit(parent, "Delete the model with ckptforge", [], [*found.own, *card])
    return True


def _may_be_settled(other: Marker, written: Manifest) -> bool:
    """Another job's records are the service's to settle, which may want to resume from them."""
    if other.job_id is not None:
        return other.job_id == written.job_id
    alive = other.author_is_alive()
    return other.paused or alive is False or (alive is None and other.deletes)


def _busy(target: Target) -> ConversionError:
    message = f"Something else is writing or deleting {target.uri}. Try again when it has ended."
    return ConversionError("output_busy", message, retryable=True)


def _delete_alone(target: Target, written: Manifest) -> None:
    marker = Marker.by_this_process(job_id=None, claim=0, deletes=True)
    record = target.record(marker.attempt, "commit")
    marker.names = [record, *(file.name for file in written.files if "/" in file.name)]  # so that their folders go
    running_here.add(marker.attempt)
    try:
        _decide(target, written, marker, record)
    except BaseException:
        with suppress(ConversionError):  # the next one to come does it
            settle(target, marker)
        raise
    else:
        settle(target, marker)
    finally:
        running_here.discard(marker.attempt)


def _decide(target: Target, written: Manifest, marker: Marker, record: str) -> None:
    if not marker.show(target):
        raise _busy(target)
    upload = target.store.begin(target.locate(record), 0, marker.attempt, _RECORD_MEMORY)
    try:
        marker.upload_ids[record] = upload.id
        marker.store(target)
        present = target.file_names()
        if marker.rivals(target, present):
            raise _busy(target)
        for errand in Errand.find_all(target, present):
            errand.call_off(target)
        found = survey(target, written, doubt="read")
        if found.state == "gone":
            return
        require_deletable(target, written, found)
        versions = {name: entry.version for name, entry in found.own.items()}
        commit = Commit(
            attempt=marker.attempt, receipts={}, replaced=versions, deletes=in_order_of_removal(target, versions)
        )
        upload.write(memoryview(commit.model_dump_json().encode()))
        upload.finish()
        if not target.store.complete(upload.uri, upload.wait()):
            raise _busy(target)
        target.sync([record])
    finally:
        upload.stop()


def in_order_of_removal(target: Target, names: Collection[str]) -> list[list[str]]:
    """A loader starts from the first stage. One that takes what shards it finds, as vLLM does, needs the second."""
    entrances = [name for name in names if leads_to_weights(name) or name == target.single_file]
    essential, rest = essential_first([name for name in names if name not in (*entrances, target.manifest_name)])
    return [entrances, essential, rest, [target.manifest_name]]

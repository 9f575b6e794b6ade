"""What has become of a finished output, from its folder's records and its files' stamps."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ckptforge.errors import ConversionError, tolerating
from ckptforge.publication.commit import Commit
from ckptforge.publication.marker import Marker
from ckptforge.publication.records import attempts_with
from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import Manifest, WrittenFile
from ckptforge.schemas.messages import listing
from ckptforge.schemas.outputs import State, Successor
from ckptforge.storage import File, Storage
from ckptforge.storage.reading import describe_change
from ckptforge.storage.store import Entry

_HASHED_AT_A_GLANCE = 32 * 2**20
Doubt = Literal["trust", "suspect", "read"]  # for a large file that has lost its stamp, as a copy does


@dataclass(frozen=True)
class Survey:
    uri: str
    state: State
    own: dict[str, Entry] = field(
        default_factory=dict
    )  # the versions that the job wrote, of the files and the manifest
    missing: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    successor: Successor | None = None

    def __str__(self) -> str:
        faults = [f"{listing(self.missing)} missing"] * bool(self.missing)
        faults += [f"{listing(self.changed)} saved over"] * bool(self.changed)
        return {
            "present": f"{self.uri} holds this job's output.",
            "changed": f"{self.uri} is no longer as this job wrote it: {'; '.join(faults)}.",
            "replaced": f"Another output has replaced this job's in {self.uri}.",
            "deleting": f"{self.uri} is being deleted. If that lasts, delete it again.",
            "gone": f"{self.uri} has been deleted.",
            "unknown": f"{self.uri} could not be looked at.",
        }[self.state]


def survey(target: Target, written: Manifest, names: Collection[str] | None = None, doubt: Doubt = "suspect") -> Survey:
    """Of all files, or those named."""
    before = _by_records(target, written)
    if before.state != "present":
        return before
    files = [file for file in written.files if names is None or file.name in names]
    entries = target.reader.for_each(lambda file: _look_at(target, file, written, doubt), files)
    # Again, after the files: a commit's record is there from before its first change until the manifest is another.
    after = _by_records(target, written)
    if after.state != "present":
        return after
    found = {file.name: entry for file, entry in zip(files, entries, strict=True)}
    own = {name: entry for name, entry in found.items() if isinstance(entry, Entry)}
    missing, changed = ([name for name in found if found[name] == fault] for fault in ("missing", "changed"))
    return Survey(target.uri, "changed" if missing or changed else "present", own | after.own, missing, changed)


def _by_records(target: Target, written: Manifest) -> Survey:
    uri, name, present = target.uri, target.manifest_name, target.file_names()
    pending = [attempt for attempt in attempts_with("commit", name, present) if attempt != written.attempt]
    commits = [commit for attempt in pending if (commit := Commit.find(target, attempt))]
    try:
        stored = target.read_entry(name) if name in present else None
        current = Manifest.parse(stored[1], stored[0].uri) if stored else None
    except ConversionError as error:
        if error.code not in ("corrupt_checkpoint", "unsupported_format", "limit_exceeded"):
            raise
        return Survey(uri, "changed", changed=[name])
    if current and (current.job_id, current.attempt) != (written.job_id, written.attempt):
        step = {"run": current.training.run, "step": current.training.step} if current.training else {}
        return Survey(uri, "replaced", successor=Successor.model_validate({"job_id": current.job_id, **step}))
    if commits and commits[0].deletes:
        return Survey(uri, "deleting")
    if commits:
        writer = target.read_record(target.record(commits[0].attempt, "writer"), Marker)
        return Survey(uri, "replaced", successor=Successor(job_id=writer.job_id if writer else None))
    if stored:
        return Survey(uri, "present", {name: stored[0]})
    is_left = any(file.name in present for file in written.files)
    return Survey(uri, "changed", missing=[name]) if is_left else Survey(uri, "gone")


def _look_at(target: Target, file: WrittenFile, written: Manifest, doubt: Doubt) -> Entry | str:
    store, uri = target.reader, target.locate(file.name)
    if not store.remote and Path(uri).is_symlink():
        return "changed"
    stamp = written.stamps.get(file.name)
    stamped = store.stamped(uri, stamp) if stamp else None
    entry = stamped or store.stat(uri)
    if entry is None:
        return "missing"
    if entry.size != file.size:
        return "changed"
    if stamped:
        return entry
    if doubt == "read" or file.size <= _HASHED_AT_A_GLANCE:
        with tolerating("source_changed"):
            return "changed" if describe_change(File(entry, store, Storage()), file) else entry
        return "changed"
    return "changed" if stamp and doubt == "suspect" else entry  # the first release made no stamps

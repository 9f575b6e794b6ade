"""Whether stored files are the ones that were written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ckptforge.errors import ConversionError
from ckptforge.publication.records import require_no_commit
from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import Manifest
from ckptforge.schemas.progress import Progress
from ckptforge.storage import File, Folder, Storage, locations
from ckptforge.storage.file_names import is_for_people, manifest_name
from ckptforge.storage.reading import describe_change


@dataclass
class Audit:
    """A finished output, held against its manifest."""

    uri: str
    files: int
    bytes: int
    missing: list[str] = field(default_factory=list)
    changed: dict[str, str] = field(default_factory=dict)  # how each differs
    unlisted: list[str] = field(default_factory=list)
    documents: list[str] = field(default_factory=list)  # not listed either, but read by no loader

    @property
    def intact(self) -> bool:
        return not (self.missing or self.changed or self.unlisted)


def audit(location: str, on_progress: Callable[[Progress], None] = lambda _: None) -> Audit:
    storage, uri = Storage(), locations.normalize(location)
    target = Target(uri, storage)
    manifest = _manifest_of(target)
    names = {file.name for file in manifest.files}
    # Files are found by listing, so that an edited manifest cannot name one outside the output.
    if target.single_file:
        present = {target.single_file: storage.file(uri)}
    else:
        present = dict(_contents(storage.folder(uri), "", names))
    result = Audit(uri, len(names), sum(file.size for file in manifest.files))
    for name in sorted(present.keys() - names - {target.manifest_name, target.marker_name}):
        inside = storage.store(uri).names_under(f"{uri}/{name[:-1]}") if name.endswith("/") else {locations.name(name)}
        (result.documents if inside and all(map(is_for_people, inside)) else result.unlisted).append(name)
    done = 0

    def count(size: int) -> None:
        nonlocal done
        done += size
        on_progress(Progress("verifying", done, result.bytes))

    for written in manifest.files:
        if (file := present.get(written.name)) is None:
            result.missing.append(written.name)
        elif change := describe_change(file, written, count):
            result.changed[written.name] = change
    return result


def _manifest_of(target: Target) -> Manifest:
    def beside(name: str) -> File | None:
        return target.storage.file(locations.join(target.folder, name))

    if file := beside(target.manifest_name):
        manifest = Manifest.parse(file.read_all(), file.uri)
        if beside(target.marker_name) and (folder := target.storage.folder(target.folder)):
            require_no_commit(folder, target.manifest_name)
        return manifest
    if beside(target.marker_name):
        reason = "A conversion is still writing it, or died while it was."
    elif isinstance(target.storage.locate(target.uri), File) and _is_output(target.storage.folder_above(target.uri)):
        reason = f"It may be part of the output {locations.parent(target.uri)}; verify that folder."
    else:
        reason = "It is unfinished, or ckptforge did not write it."
    raise ConversionError("incomplete_checkpoint", f"{target.uri} has no {target.manifest_name}. {reason}")


def _is_output(folder: Folder | None) -> bool:
    return folder is not None and manifest_name(None) in folder.file_names


def _contents(folder: Folder | None, prefix: str, listed: set[str]) -> Iterator[tuple[str, File | None]]:
    """A folder in which the manifest lists nothing is one entry. Hidden entries and other outputs are passed over."""
    if folder is None:
        return
    for name in folder.file_names:
        if not name.startswith(".") or prefix + name in listed:
            yield prefix + name, folder.file(name)
    for name in folder.folder_names:
        path = f"{prefix}{name}/"
        if any(file.startswith(path) for file in listed):
            yield from _contents(folder.folder(name), path, listed)
        elif not name.startswith(".") and not _is_output(folder.folder(name)):
            yield path, None

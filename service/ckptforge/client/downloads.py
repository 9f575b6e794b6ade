"""Fetching a job's output. No file gets its name until every file has passed its checksum."""

import hashlib
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from ckptforge.client.connection import Connection, retrying
from ckptforge.errors import ConversionError
from ckptforge.schemas.jobs import Job
from ckptforge.schemas.manifest import Manifest, WrittenFile
from ckptforge.schemas.messages import did_you_mean, listing
from ckptforge.schemas.progress import Progress
from ckptforge.storage.file_names import manifest_name, single_file_of

_UNSAFE_SEGMENT = re.compile(r"(\..*)?|.*[\\:\x00-\x1f\ud800-\udfff].*", re.DOTALL)  # no output has hidden files


def download(
    connection: Connection,
    route: str,
    job: Job,
    folder: Path,
    names: list[str] | None,
    on_progress: Callable[[Progress], object] | None,
) -> list[Path]:
    single_file = single_file_of(job.recipe["output"]["uri"])
    return download_files(connection, route, _manifest_of(job), single_file, folder, names, on_progress)


def download_files(
    connection: Connection,
    route: str,
    manifest: Manifest,
    single_file: str | None,
    folder: Path,
    names: list[str] | None,
    on_progress: Callable[[Progress], object] | None,
) -> list[Path]:
    files = _chosen(manifest, names)
    folder = folder.expanduser()
    paths = {name: _within(folder, name) for name in [*files, manifest_name(single_file)]}
    record = paths.pop(manifest_name(single_file))
    total = sum(file.size for file in files.values())

    def report(before: int, size: int) -> None:
        if on_progress:
            on_progress(Progress("writing", before + size, total))

    try:
        if names is None and not single_file:
            _refuse_strangers(folder, {record.name, *(name.partition("/")[0] for name in files)})
        missing = {name: file for name, file in files.items() if not _is_there(paths[name], file)}
        done, drafts = total - sum(file.size for file in missing.values()), {}
        for name, file in missing.items():
            drafts[name] = _draft_of(folder, file)
            _fetch(connection, f"{route}/{quote(name)}", file, drafts[name], partial(report, done))
            done += file.size
        for name, draft in drafts.items():
            paths[name].parent.mkdir(parents=True, exist_ok=True)
            draft.replace(paths[name])
        if names is None:  # last, since a manifest means that the output is whole
            record.write_bytes(manifest.to_bytes())
    except OSError as error:
        message = f"Could not write {error.filename or folder}: {error.strerror or error}."
        raise ConversionError("storage_error", message, retryable=False) from error
    report(total, 0)
    return list(paths.values())


def _manifest_of(job: Job) -> Manifest:
    if not job.finished:
        raise ConversionError("not_finished", f"{job.id} is still {job.status}. Wait for it first.", retryable=True)
    if not isinstance(job.result, Manifest):
        why = "it was a dry run" if job.dry_run else f"its status is {job.status}"
        raise ConversionError("not_found", f"{job.id} has no files: {why}.")
    return job.result


def _chosen(manifest: Manifest, names: list[str] | None) -> dict[str, WrittenFile]:
    files = {file.name: file for file in manifest.files}
    for name in names or ():
        if name not in files:
            hint = did_you_mean(name, files) or f" It wrote {listing(files)}."
            raise ConversionError("not_found", f"The job wrote no file named {name!r}.{hint}")
    return files if names is None else {name: files[name] for name in names}


def _within(folder: Path, name: str) -> Path:
    if any(map(_UNSAFE_SEGMENT.fullmatch, name.split("/"))):
        raise ConversionError("access_denied", f"The service names a file that is not safe to write: {name!r}.")
    return folder / name


def _refuse_strangers(folder: Path, own: set[str]) -> None:
    """A loader would prefer another model's `model.safetensors` to these shards."""
    present = [path.name for path in folder.iterdir()] if folder.exists() else []
    if strangers := sorted(name for name in present if name not in own and not name.startswith(".")):
        message = f"{folder} already holds {listing(strangers)}, which this job did not write."
        raise ConversionError("output_exists", f"{message} Choose a new or empty folder.")


def _is_there(path: Path, file: WrittenFile) -> bool:
    if not os.path.lexists(path):
        return False
    if path.is_file() and path.stat().st_size == file.size:
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256:
                return True
    raise ConversionError("output_exists", f"{path} exists and is not this job's. Remove it, or choose another folder.")


def _draft_of(folder: Path, file: WrittenFile) -> Path:
    """Named after the content, so that only the same bytes are ever resumed."""
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f".ckptforge-{hashlib.sha256(f'{file.sha256} {file.name}'.encode()).hexdigest()[:24]}.part"


def _fetch(connection: Connection, route: str, file: WrittenFile, draft: Path, report: Callable[[int], None]) -> None:
    draft.touch()
    resumed = draft.stat().st_size > 0
    with draft.open("r+b") as stream:
        transfer = _Transfer(connection, route, file.size, stream, report)
        while stream.tell() < file.size:
            retrying(transfer.advance, connection.retry_seconds)
        stream.flush()
        os.fsync(stream.fileno())
    if transfer.digest.hexdigest() == file.sha256 and draft.stat().st_size == file.size:
        return
    draft.unlink()
    if not resumed:
        message = f"{file.name} arrived with another size or SHA-256 than the job wrote. Check the stored output."
        raise ConversionError("verification_failed", message)
    _fetch(connection, route, file, draft, report)  # the damage may have been in the part that was kept


class _Transfer:
    def __init__(
        self, connection: Connection, route: str, size: int, draft: BinaryIO, report: Callable[[int], None]
    ) -> None:
        self._connection, self._route, self._size, self._draft, self._report = connection, route, size, draft, report
        self.digest = hashlib.sha256()
        while kept := draft.read(2**20):
            self.digest.update(kept)

    def advance(self) -> None:
        """Get further, or raise. So a link that keeps breaking is borne for as long as bytes arrive."""
        start = self._draft.tell()
        try:
            self._receive(start)
        except ConversionError as error:
            if not error.retryable or self._draft.tell() == start:
                raise
        if self._draft.tell() == start:
            raise ConversionError("unavailable", f"The reply for {self._route} keeps ending early.", retryable=True)

    def _receive(self, start: int) -> None:
        with self._connection.stream(self._route, start) as reply:
            repeated = 0 if reply.status_code == 206 else start  # a proxy may ignore Range
            for chunk in reply.iter_bytes():
                new, repeated = chunk[repeated:], max(0, repeated - len(chunk))
                self._draft.write(new)
                self.digest.update(new)
                if self._draft.tell() > self._size:
                    return
                self._report(self._draft.tell())

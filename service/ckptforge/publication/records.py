"""The hidden files that an attempt keeps in an output's folder."""

import re
from collections.abc import Iterable
from typing import Literal

from ckptforge.errors import ConversionError
from ckptforge.schemas.manifest import Manifest
from ckptforge.storage import Folder

Record = Literal["writer", "commit", "errand"]


def record_name(manifest_name: str, attempt: str, kind: Record) -> str:
    """No two attempts share a record's name, so a request that arrives late cannot harm another's."""
    return f".{manifest_name}.{attempt}.{kind}"


def attempts_with(kind: Record, manifest_name: str, names: Iterable[str]) -> list[str]:
    pattern = re.compile(rf"\.{re.escape(manifest_name)}\.([0-9a-f]+)\.{kind}")
    return [found[1] for name in names if (found := pattern.fullmatch(name))]


def require_no_commit(folder: Folder, manifest_name: str) -> None:
    """While an output takes another's place, the files are of both, and the manifest is the old one's."""
    committing = attempts_with("commit", manifest_name, folder.file_names)
    file = folder.file(manifest_name) if committing else None
    if file and committing != [Manifest.parse(file.read_all(), file.uri).attempt]:
        message = f"The output in {folder.uri} is being replaced or deleted, or its writer died while it was."
        raise ConversionError("incomplete_checkpoint", f"{message} Wait for that conversion, or run it again.")

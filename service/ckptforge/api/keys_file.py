"""CKPTFORGE_KEYS_FILE: the named keys, of which only hashes are kept."""

import fcntl
import json
import logging
import os
import re
import secrets
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import IO, Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, StrictBool, TypeAdapter, ValidationError

from ckptforge.api.callers import Caller, digest_of
from ckptforge.errors import ConversionError
from ckptforge.recipe.documents import parse_document
from ckptforge.recipe.fields import one_or_many
from ckptforge.schemas.fields import Model, Name
from ckptforge.schemas.messages import did_you_mean
from ckptforge.storage.roots import NamedKey, resolve_root

log = logging.getLogger(__name__)
_EMPTY_LIST = re.compile(rb"^(\xef\xbb\xbf)?\[\]\s*", re.MULTILINE)


def _folder_name(name: str) -> str:
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9._@-]{0,63}", name) or name.lower().startswith("job_"):
        raise ValueError("it names a folder: use up to 64 letters, digits and . _ @ -, and do not start with job_")
    return name


def _sha256(value: object) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", str(value)) or str(value).lower() == digest_of("").hex():
        raise ValueError("it must be the key's SHA-256 in hex, as `ckptforge keys add` writes it")
    return str(value).lower()


def _root(root: str) -> str:
    if re.search(r",\s*([/~]|\w+://)", root):
        raise ValueError("several roots are joined by a comma; give each one by itself")
    if "*" in root:
        raise ValueError("a root is a folder with all that is under it, and no pattern; leave out the *")
    try:
        return resolve_root(root.strip())
    except ConversionError as error:
        raise ValueError(error.message.rstrip(".")) from None


def _listed(value: Any) -> Any:
    """A list whose last line was deleted is null in YAML, and must not come to mean the service's roots."""
    return [] if value is None else one_or_many(value)


_Roots = Annotated[list[Annotated[str, AfterValidator(_root)]] | None, BeforeValidator(_listed)]


class _Entry(Model):
    name: Annotated[Name, AfterValidator(_folder_name)]
    key_sha256: Annotated[str, BeforeValidator(_sha256)]
    read_roots: _Roots = None
    write_roots: _Roots = None
    admin: StrictBool = False


_ENTRIES = TypeAdapter(list[_Entry])


class KeysFile:
    """Read again whenever it changes, so that a key is added or revoked without a restart."""

    def __init__(self, path: Path) -> None:
        self._path = path
        version = self._version()
        self._known: tuple[object, list[Caller] | None] = version, self._read()

    def callers(self) -> list[Caller] | None:
        """None while the file is at fault: the edit that broke it may have been meant to revoke a key."""
        if (version := self._version()) != self._known[0]:
            try:
                self._known = version, self._read()
            except ConversionError as error:
                log.error("%s No named key works until that is mended.", error)
                self._known = version, None
        return self._known[1]

    def _version(self) -> object:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    def _read(self) -> list[Caller]:
        try:
            with self._path.open("rb") as file:
                with suppress(OSError):  # a file system with no locks, where `keys` writes nothing either
                    fcntl.flock(file, fcntl.LOCK_SH)
                entries = _parse(file.read(), self._path)
        except OSError as error:
            raise _fault(self._path, f"{error.strerror}. `ckptforge keys add NAME` makes it.") from None
        return [Caller(bytes.fromhex(entry.key_sha256), _key_of(entry, entries)) for entry in entries]


def _key_of(entry: _Entry, entries: list[_Entry]) -> NamedKey:
    inherits = not entry.admin and None in (entry.read_roots, entry.write_roots)
    others = {root for other in entries if inherits and other is not entry for root in other.write_roots or ()}
    return NamedKey(**entry.model_dump(exclude={"key_sha256"}), others_roots=sorted(others))


def add_key(path: Path, key: NamedKey) -> str:
    """Gives the new key, which is stored nowhere. The entry is appended, so the file keeps its comments and owner."""
    api_key = f"ckf_{secrets.token_hex(24)}"
    given = {name: value for name, value in vars(key).items() if name in _Entry.model_fields and value is not None}
    (entry,) = _validated([{**given, "key_sha256": digest_of(api_key).hex()}], path, numbered=False)
    added = yaml.safe_dump([entry.model_dump(exclude_defaults=True)], sort_keys=False).encode()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            text = _text_to_edit(file, path)
            earlier = _parse(text, path)
            if key.name.lower() in (other.name.lower() for other in earlier):
                raise _fault(path, f"It has a key named {key.name}. To replace it, `ckptforge keys remove` it first.")
            kept = text if earlier else _EMPTY_LIST.sub(b"", text)
            added = b"\n" * (kept[-1:] not in b"\n") + added
            if not _holds(kept + added, [*earlier, entry], path):
                raise _fault(path, "A key cannot be appended. Write the list with each `- name:` at a line's start.")
            if kept != text:
                file.truncate(0)
                added = kept + added
            file.write(added)
    except OSError as error:
        raise _fault(path, f"{error.strerror}.") from None
    return api_key


def remove_key(path: Path, name: str) -> None:
    """Only the entry's own lines go, so the file keeps its comments and owner."""
    try:
        with path.open("r+b") as file:
            text = _text_to_edit(file, path)
            entries = _parse(text, path)
            names = [entry.name for entry in entries]
            if name not in names:
                raise _fault(path, f"It has no key named {name}.{did_you_mean(name, names)}")
            left = _without_entry(text, names.index(name))
            if not _holds(left, [entry for entry in entries if entry.name != name], path):
                raise _fault(path, f"The entry of {name} does not have lines of its own. Delete it in an editor.")
            file.seek(0)
            file.write(left)
            file.truncate()
    except OSError as error:
        raise _fault(path, f"{error.strerror}.") from None


def _text_to_edit(file: IO[bytes], path: Path) -> bytes:
    fcntl.flock(file, fcntl.LOCK_EX)
    file.seek(0)
    if b"\0" in (text := file.read()):
        raise _fault(path, "It is saved as UTF-16, in which it can be read but not edited. Save it as UTF-8.")
    return text


def _without_entry(text: bytes, number: int) -> bytes:
    try:
        entries: Any = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:  # JSON with tabs
        return text
    entry = last = entries.value[number]
    while isinstance(last, yaml.CollectionNode) and not last.flow_style:  # a block ends after the next one's comments
        last = last.value[-1][1] if isinstance(last, yaml.MappingNode) else last.value[-1]
    lines = text.splitlines(keepends=True)
    return b"".join(lines[: entry.start_mark.line] + lines[last.end_mark.line + 1 :])


def _holds(text: bytes, entries: list[_Entry], path: Path) -> bool:
    try:
        return _parse(text, path) == entries
    except ConversionError:
        return False


def _parse(text: bytes, path: Path) -> list[_Entry]:
    try:
        document = parse_document(text) if text.decode(json.detect_encoding(text), "replace").strip() else None
    except ConversionError as error:
        raise _fault(path, error.message.replace("recipe", "file")) from None
    entries = _validated([] if document is None else document, path)
    for field in ("name", "key_sha256"):
        counts = Counter(getattr(entry, field).lower() for entry in entries)
        if twins := [entry.name for entry in entries if counts[getattr(entry, field).lower()] > 1]:
            raise _fault(path, f"The keys {twins[0]} and {twins[-1]} have the same {field}.")
    return entries


def _validated(document: Any, path: Path, numbered: bool = True) -> list[_Entry]:
    try:
        return _ENTRIES.validate_python(document)
    except ValidationError as error:  # its own text quotes the input, where somebody may have pasted a key
        finding = error.errors()[0]
        if len(finding["loc"]) < 2:
            raise _fault(path, "It must be a list of {name, key_sha256, read_roots, write_roots, admin}.") from None
        number, field, *_ = finding["loc"]
        problem = f"{field}: {finding['msg'].removeprefix('Value error, ')}."
        if not numbered:
            raise ConversionError("invalid_setting", f"The key's {problem}") from None
        raise _fault(path, f"Entry {int(number) + 1}, {problem}") from None


def _fault(path: Path, problem: str) -> ConversionError:
    return ConversionError("invalid_setting", f"CKPTFORGE_KEYS_FILE, {path}: {problem}")

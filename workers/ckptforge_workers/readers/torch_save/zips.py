"""Finds the entries of an uncompressed zip by byte range, with as few requests as can be."""

import struct
import zlib
from dataclasses import dataclass

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import File

_LOCAL = struct.Struct("<4s22xHH")
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END = struct.Struct("<4s8xIIH")
_END64 = struct.Struct("<4s36xQQ")
_LOCATOR64 = struct.Struct("<4s4xQ4x")
_IN_ZIP64 = 0xFFFFFFFF
_HAS_DESCRIPTOR = 0x08
_ALIGNMENT = 64


@dataclass(slots=True)
class ZipEntry:
    header_offset: int
    size: int
    crc: int
    flags: int
    compressed: bool
    end: int = 0  # where the next entry starts


class Zip:
    """The archive that lies in `file` from `start` for `length` bytes; by default, the whole file.

    With `most_entries`, only the first are listed, which is good for comparing archives and not for reading them.
    """

    def __init__(self, file: File, start: int = 0, length: int | None = None, most_entries: int = 0) -> None:
        self.file, self._start, self._most_entries = file, start, most_entries
        self._length = file.size - start if length is None else length
        file.require_range(start, self._length)
        self._held, self._held_offset = b"", 0
        self._written_by_torch = False
        try:
            self.entries = self._read_directory()
        except (struct.error, IndexError) as error:
            raise self._damaged("its zip directory is broken") from error

    def read(self, name: str, limit: int) -> bytes:
        """A small entry's content, checked against its CRC."""
        entry = self.entries[name]
        limits.require_within(entry.size, limit, f"The size of {name} in {self.file.uri}")
        if 0 <= entry.end - entry.header_offset - entry.size < 2**16:
            self._hold(entry.header_offset, entry.end)  # its header and content, in one request
        data = self._read(self.data_offset(name) - self._start, entry.size)
        self._held, self._held_offset = b"", 0
        if entry.crc and zlib.crc32(data) != entry.crc:  # torch can be told to write zeros
            raise self._damaged(f"{name} fails its checksum")
        return data

    def data_offset(self, name: str) -> int:
        """Where an entry's bytes start in the file."""
        entry = self.entries[name]
        if entry.compressed:
            message = f"{self.file.uri} was zipped again with compression. Load it with torch and save it again."
            raise ConversionError("unsupported_format", message)
        offset = self._aligned_offset(entry, name) or self._offset_from_header(entry)
        if offset + entry.size > entry.end:
            raise self._damaged(f"{name} runs into the next entry")
        return self._start + offset

    def _aligned_offset(self, entry: ZipEntry, name: str) -> int | None:
        """torch aligns data and puts only a descriptor after it, which saves a request for each tensor."""
        if not self._written_by_torch or not entry.flags & _HAS_DESCRIPTOR:
            return None
        earliest = entry.header_offset + _LOCAL.size + len(name)
        candidates = (entry.end - descriptor - entry.size for descriptor in (16, 24))
        return next((at for at in candidates if at % _ALIGNMENT == 0 and 0 <= at - earliest < 2 * _ALIGNMENT), None)

    def _offset_from_header(self, entry: ZipEntry) -> int:
        head = self._read(entry.header_offset, max(_LOCAL.size, min(512, entry.end - entry.header_offset)))
        signature, name_length, extra_length = _LOCAL.unpack_from(head)
        if signature != b"PK\x03\x04":
            raise self._damaged("an entry is not where its zip directory says")
        extra = _LOCAL.size + name_length
        offset: int = entry.header_offset + extra + extra_length
        self._written_by_torch |= head[extra : extra + 2] == b"FB" and offset % _ALIGNMENT == 0
        return offset

    def _read(self, offset: int, length: int) -> bytes:
        if offset < 0 or offset + length > self._length:
            raise self._damaged("its zip directory points outside it")
        first = offset - self._held_offset
        if 0 <= first <= len(self._held) - length:
            return self._held[first : first + length]
        return self.file.read(self._start + offset, length)

    def _hold(self, start: int, stop: int) -> None:
        """Keep these bytes for the reads that follow."""
        self._held, self._held_offset = self._read(start, stop - start), start

    def _find_end_record(self) -> int:
        # The record is last unless the archive has a comment, which is at most 64 KiB.
        for reach in (8192 if self.file.store.remote else 1024, 2**16 + 128):
            offset = max(0, self._length - reach)
            self._hold(offset, self._length)
            if (found := self._held.rfind(b"PK\x05\x06", 0, 4 - _END.size)) >= 0:
                return offset + found
        raise self._damaged("it is cut short (its zip directory is missing)")

    def _read_directory(self) -> dict[str, ZipEntry]:
        end = self._find_end_record()
        _, size, offset, _ = _END.unpack(self._read(end, _END.size))
        signature, end64 = _LOCATOR64.unpack(self._read(end - _LOCATOR64.size, _LOCATOR64.size))
        if signature == b"PK\x06\x07":
            end = end64
            _, size, offset = _END64.unpack(self._read(end, _END64.size))
        if offset + size != end:
            raise self._damaged("bytes are missing from it, or were added")
        limits.require_within(size, limits.HEADER_BYTES, f"The size of the zip directory in {self.file.uri}")
        entries = self._parse_entries(self._read(offset, size))
        for entry in sorted(entries.values(), key=lambda entry: -entry.header_offset):
            entry.end, offset = offset, entry.header_offset
        return entries

    def _parse_entries(self, directory: bytes) -> dict[str, ZipEntry]:
        entries: dict[str, ZipEntry] = {}
        position = 0
        text = directory.decode("latin-1")  # one character for each byte
        while position < len(directory) and not 0 < self._most_entries <= len(entries):
            record = _CENTRAL.unpack_from(directory, position)
            signature, flags, method, crc, packed, size, name_length, extra_length, comment_length, offset = record
            name_end = position + _CENTRAL.size + name_length
            name = text[name_end - name_length : name_end]
            if signature != b"PK\x01\x02" or name in entries:
                raise self._damaged("its zip directory is broken")
            if extra_length:
                wide = _zip64_values(directory[name_end : name_end + extra_length])
                size, packed, offset = [wide.pop(0) if each == _IN_ZIP64 else each for each in (size, packed, offset)]
            entries[name] = ZipEntry(offset, size, crc, flags, method != 0 or packed != size)
            position = name_end + extra_length + comment_length
        return entries

    def _damaged(self, why: str) -> ConversionError:
        return ConversionError("corrupt_checkpoint", f"{self.file.uri} is damaged: {why}. Copy it again.")


def _zip64_values(extra: bytes) -> list[int]:
    position = 0
    while position + 4 <= len(extra):
        kind, length = struct.unpack_from("<HH", extra, position)
        if kind == 1:
            return list(struct.unpack_from(f"<{length // 8}Q", extra, position + 4))
        position += 4 + length
    return []

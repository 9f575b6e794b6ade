"""Sending stored files through the API in fixed memory: one file, or several as a tar archive, with Range."""

import logging
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Send

from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge.storage.reading import read_ahead

log = logging.getLogger(__name__)
Piece = bytes | File
_CHUNK_BYTES = 2 * 2**20
_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")


def as_tar(files: Mapping[str, File], modified: int) -> list[Piece]:
    """The same bytes each time, so that a download can be resumed."""
    pieces: list[Piece] = []
    for name, file in files.items():
        member = tarfile.TarInfo(name)
        member.size, member.mtime = file.size, modified
        pieces += [member.tobuf(tarfile.PAX_FORMAT), file, bytes(-file.size % tarfile.BLOCKSIZE)]
    return [*pieces, bytes(2 * tarfile.BLOCKSIZE)]


def download_of(request: Request, pieces: Sequence[Piece], file_name: str, version: str) -> Response:
    total = sum(map(_size, pieces))
    headers = {
        "Accept-Ranges": "bytes",
        "Cache-Control": "private, no-store",
        "Content-Disposition": f"attachment; filename*=utf-8''{quote(file_name, safe='', errors='replace')}",
        "ETag": f'"{version}"',
        "X-Content-Type-Options": "nosniff",
    }
    is_same = request.headers.get("if-range", headers["ETag"]) == headers["ETag"]
    wanted = _wanted(request.headers.get("range", ""), total) if is_same else None
    if wanted is not None:
        if not wanted:
            return Response(None, 416, {"Content-Range": f"bytes */{total}"})
        headers["Content-Range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{total}"
    span = wanted or range(total)
    headers["Content-Length"] = str(len(span))
    body = read_ahead(_read, _cuts(pieces, span))
    return _Download(body, 206 if wanted else 200, headers, "application/octet-stream")


class _Download(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """A reply that ends short of its length is an error to every client."""
        try:
            await super().stream_response(send)
        except ConversionError as error:
            log.warning("A download was broken off. %s", error)


def _wanted(header: str, total: int) -> range | None:
    """None for all, as also for several ranges, which a server may answer so."""
    found = _RANGE.fullmatch(header)
    if not found or not any(found.groups()):
        return None
    first, last = found.groups()
    if not first:
        return range(max(0, total - int(last)), total)
    return range(int(first), min(total, int(last or total) + 1))


def _size(piece: Piece) -> int:
    return piece.size if isinstance(piece, File) else len(piece)


def _cuts(pieces: Sequence[Piece], span: range) -> Iterator[tuple[Piece, int, int]]:
    at = 0
    for piece in pieces:
        start, stop = max(0, span.start - at), min(_size(piece), span.stop - at)
        for offset in range(start, stop, _CHUNK_BYTES):
            yield piece, offset, min(_CHUNK_BYTES, stop - offset)
        at += _size(piece)


def _read(cut: tuple[Piece, int, int]) -> bytes:
    piece, offset, length = cut
    return piece.read(offset, length) if isinstance(piece, File) else piece[offset : offset + length]

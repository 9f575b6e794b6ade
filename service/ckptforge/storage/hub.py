"""Model repositories on the Hugging Face Hub, read by byte range with no copy on disk."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from huggingface_hub import HfApi, get_session, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from ckptforge.errors import ConversionError
from ckptforge.storage import hub_faults
from ckptforge.storage.patience import Patience
from ckptforge.storage.store import Entry, Listing, Store
from ckptforge.version import __version__

T = TypeVar("T")
_TIMEOUT = 120
_AS_STORED = {"Accept-Encoding": "identity"}


@dataclass(frozen=True)
class Snapshot:
    repository: str
    commit: str
    sizes: dict[str, int]  # by path
    digests: dict[str, str]  # the SHA-256 of each large file
    is_private: bool
    current_name: str  # the Hub leads from a repository's old name to its new one


@dataclass
class _Link:
    """Where the Hub sends those who ask for a file. It limits how often it may be asked, and its CDN does not."""

    url: str | None  # None if every range has to be asked of the Hub
    has_worked: bool = False


class HubStore(Store):
    """A revision is resolved once, so all of a job's files come from one commit, which is their version."""

    remote = True

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._lock = threading.Lock()
        self._snapshots: dict[tuple[str, str], Snapshot] = {}
        self._pinned: dict[tuple[str, str], str] = {}
        self._links: dict[str, _Link] = {}
        self._linking = threading.Lock()

    def stat(self, uri: str) -> Entry | None:
        snapshot, path = self._resolve(uri)
        return Entry(uri, snapshot.sizes[path], snapshot.commit) if path in snapshot.sizes else None

    def stamped(self, uri: str, stamp: str) -> Entry | None:
        """The stamp is the file's SHA-256."""
        snapshot, path = self._resolve(uri)
        return Entry(uri, snapshot.sizes[path], snapshot.commit) if snapshot.digests.get(path) == stamp else None

    def children(self, uri: str) -> Listing | None:
        snapshot, path = self._resolve(uri)
        prefix = f"{path}/" if path else ""
        inside = {name[len(prefix) :]: size for name, size in snapshot.sizes.items() if name.startswith(prefix)}
        if path and not inside:
            return None
        files = {
            name: Entry(f"{uri}/{name}", size, snapshot.commit) for name, size in inside.items() if "/" not in name
        }
        return Listing(files, sorted({name.partition("/")[0] for name in inside if "/" in name}))

    def read_into(self, entry: Entry, offset: int, buffers: Sequence[memoryview]) -> None:
        pending = deque(buffers)
        stop = offset + sum(map(len, buffers))
        while pending:
            self._ask(entry.uri, lambda: self._read_some(entry, stop, pending))

    def is_public(self, uri: str) -> bool:
        return not self._resolve(uri)[0].is_private

    def pin(self, uri: str, version: str) -> None:
        self._pinned[parts_of(uri)[:2]] = version

    def _resolve(self, uri: str) -> tuple[Snapshot, str]:
        repository, revision, path = parts_of(uri)
        key = repository, revision
        with self._lock:
            if key not in self._snapshots:
                top = uri.removesuffix(path).rstrip("/")
                self._snapshots[key] = self._fetch(top, repository, self._pinned.get(key, revision))
            return self._snapshots[key], path

    def _fetch(self, uri: str, repository: str, revision: str) -> Snapshot:
        return self._ask(uri, partial(fetch_snapshot, repository, revision))

    def _ask(self, uri: str, request: Callable[[], T]) -> T:
        return self._patience.retry(lambda: hub_faults.coded("read", uri, request))

    def _read_some(self, entry: Entry, stop: int, pending: deque[memoryview]) -> None:
        snapshot, path = self._resolve(entry.uri)
        home = hf_hub_url(snapshot.repository, path, revision=snapshot.commit)
        wanted = sum(map(len, pending))
        headers = {"Range": f"bytes={stop - wanted}-{stop - 1}", **_AS_STORED}
        link = _Link(None) if wanted == entry.size else self._link(entry.uri, home)
        if link.url:
            with get_session().stream("GET", link.url, headers=headers, timeout=_TIMEOUT) as reply:
                if not reply.is_client_error or reply.status_code == 429:
                    _take_range(reply, entry, stop, pending)
                    link.has_worked = True
                    return
            link.url = None  # it has expired, or serves no ranges
        with get_session().stream("GET", home, headers=_hub_headers() | headers, timeout=_TIMEOUT) as reply:
            _take_range(reply, entry, stop, pending)

    def _link(self, uri: str, home: str) -> _Link:
        """Asked for without a range: a link that the Hub gives for one range may be signed for that one alone."""
        with self._linking:
            link = self._links.get(uri)
            if link is None or (link.url is None and link.has_worked):
                link = self._links[uri] = _Link(_redirection(uri, home))
            return link


def parts_of(uri: str) -> tuple[str, str, str]:
    """The repository, the revision and the path."""
    owner, _, rest = uri.removeprefix("hf://").partition("/")
    versioned_name, _, path = rest.partition("/")
    name, _, revision = versioned_name.partition("@")
    return f"{owner}/{name}", unquote(revision) or "main", path


def hub_api() -> HfApi:
    return HfApi(library_name="ckptforge", library_version=__version__)


def _hub_headers() -> dict[str, str]:
    return build_hf_headers(library_name="ckptforge", library_version=__version__) | _AS_STORED


def _redirection(uri: str, home: str) -> str | None:
    """Where the Hub sends a request for `home`, unless it serves the file itself. No body is read."""
    with get_session().stream("GET", home, headers=_hub_headers(), timeout=_TIMEOUT, follow_redirects=False) as reply:
        if not reply.is_redirect:
            _require_success(reply, uri)
            return None
        location: str = reply.headers["Location"]
    return location if urlsplit(location).netloc not in ("", urlsplit(home).netloc) else None


def _require_success(reply: Any, uri: str) -> None:
    if reply.is_server_error or reply.status_code == 429:  # its body, from a proxy or a CDN, can be anything
        raise hub_faults.answered(reply.status_code, reply.headers, "read", uri)
    hf_raise_for_status(reply)


def _take_range(reply: Any, entry: Entry, stop: int, pending: deque[memoryview]) -> None:
    """Fill buffers until the reply ends or breaks off. Raises unless that got somewhere."""
    _require_success(reply, entry.uri)
    wanted = sum(map(len, pending))
    whole = wanted == entry.size and reply.headers.get("Content-Length") == str(wanted)
    if not whole and reply.headers.get("Content-Range") != f"bytes {stop - wanted}-{stop - 1}/{entry.size}":
        message = f"The Hub sent another range of {entry.uri} than was asked. Check any proxy or mirror."
        raise ConversionError("storage_error", message)
    try:
        _fill(pending, reply.iter_bytes())
    except Exception:
        if sum(map(len, pending)) == wanted:
            raise


def _fill(pending: deque[memoryview], chunks: Iterable[bytes]) -> None:
    for data in chunks:
        chunk = memoryview(data)
        while chunk and pending:
            buffer = pending.popleft()
            count = min(len(buffer), len(chunk))
            buffer[:count], chunk = chunk[:count], chunk[count:]
            if count < len(buffer):
                pending.appendleft(buffer[count:])
    if pending:
        raise EOFError


def fetch_snapshot(repository: str, revision: str) -> Snapshot:
    api = hub_api()
    info = api.model_info(repository, revision=revision, files_metadata=True, timeout=_TIMEOUT)
    if not info.sha:
        message = f"The Hub did not name a commit of hf://{repository}. Check HF_ENDPOINT."
        raise ConversionError("storage_error", message, retryable=False)
    sizes = {file.rfilename: file.size for file in info.siblings or () if file.size is not None}
    digests = {file.rfilename: file.lfs.sha256 for file in info.siblings or () if file.lfs and file.size is not None}
    if not info.siblings or len(sizes) < len(info.siblings):  # mirrors leave sizes out
        tree = api.list_repo_tree(repository, revision=info.sha, recursive=True)
        sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
    return Snapshot(repository, info.sha, dict(sorted(sizes.items())), digests, bool(info.private), info.id)

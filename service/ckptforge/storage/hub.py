"""Model repositories on the Hugging Face Hub, read by byte range with no copy on disk."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from huggingface_hub import HfApi, errors, get_session, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from ckptforge.errors import ConversionError
from ckptforge.storage.store import Entry, Listing, Store
from ckptforge.version import __version__

T = TypeVar("T")
_PAUSES = (0.2, 1.0, 4.0)  # seconds between tries that got nowhere
_TIMEOUT = 120
_LOG_IN = "Set HF_TOKEN, or run `hf auth login`"


@dataclass(frozen=True)
class _Snapshot:
    repository: str
    commit: str
    sizes: dict[str, int]  # by path


class HubStore(Store):
    """A revision is resolved once, so all of a job's files come from one commit, which is their version."""

    remote = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._snapshots: dict[tuple[str, str], _Snapshot] = {}
        self._signed_urls: dict[str, str] = {}  # the Hub limits how often it may be asked for these

    def stat(self, uri: str) -> Entry | None:
        snapshot, path = self._resolve(uri)
        return Entry(uri, snapshot.sizes[path], snapshot.commit) if path in snapshot.sizes else None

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
            _with_retries(lambda: self._read_some(entry, stop, pending), entry.uri)

    def _resolve(self, uri: str) -> tuple[_Snapshot, str]:
        owner, _, rest = uri.removeprefix("hf://").partition("/")
        versioned_name, _, path = rest.partition("/")
        name, _, revision = versioned_name.partition("@")
        key = f"{owner}/{name}", unquote(revision) or "main"
        with self._lock:
            if key not in self._snapshots:
                self._snapshots[key] = _with_retries(lambda: _fetch_snapshot(*key), f"hf://{owner}/{versioned_name}")
            return self._snapshots[key], path

    def _read_some(self, entry: Entry, stop: int, pending: deque[memoryview]) -> None:
        """Fill buffers until the reply ends or breaks off. Raises unless that got somewhere."""
        snapshot, path = self._resolve(entry.uri)
        wanted = sum(map(len, pending))
        span = f"{stop - wanted}-{stop - 1}"
        home = hf_hub_url(snapshot.repository, path, revision=snapshot.commit)
        signed = self._signed_urls.get(entry.uri)
        headers = {} if signed else build_hf_headers(library_name="ckptforge", library_version=__version__)
        headers |= {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", signed or home, headers=headers, timeout=_TIMEOUT) as reply:
            if signed and reply.is_client_error:
                self._signed_urls.pop(entry.uri, None)
                raise ConnectionError  # the link has expired, and the next try gets a new one
            if reply.is_server_error:  # its body, from a proxy or a CDN, can be anything
                raise _answered(reply.status_code, entry.uri)
            hf_raise_for_status(reply)
            whole = wanted == entry.size and reply.headers.get("Content-Length") == str(wanted)
            if not whole and reply.headers.get("Content-Range") != f"bytes {span}/{entry.size}":
                message = f"The Hub sent another range of {entry.uri} than was asked. Check any proxy or mirror."
                raise ConversionError("storage_error", message)
            if urlsplit(str(reply.url)).netloc != urlsplit(home).netloc:
                self._signed_urls[entry.uri] = str(reply.url)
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


def _fetch_snapshot(repository: str, revision: str) -> _Snapshot:
    api = HfApi(library_name="ckptforge", library_version=__version__)
    info = api.model_info(repository, revision=revision, files_metadata=True, timeout=_TIMEOUT)
    if not info.sha:
        message = f"The Hub did not name a commit of hf://{repository}. Check HF_ENDPOINT."
        raise ConversionError("storage_error", message, retryable=False)
    sizes = {file.rfilename: file.size for file in info.siblings or () if file.size is not None}
    if not info.siblings or len(sizes) < len(info.siblings):  # mirrors leave sizes out
        tree = api.list_repo_tree(repository, revision=info.sha, recursive=True)
        sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
    return _Snapshot(repository, info.sha, dict(sorted(sizes.items())))


def _with_retries(call: Callable[[], T], uri: str) -> T:
    pauses = list(_PAUSES)
    while True:
        try:
            return call()
        except Exception as error:  # the HTTP library, and so its errors, differs between huggingface_hub's releases
            coded = _coded(error, uri)
            if not (coded.retryable and pauses):
                raise coded from None  # the cause can quote the token or a signed link
        time.sleep(pauses.pop(0))


def _answered(status: int, uri: str) -> ConversionError:
    transient = status in (408, 429) or status >= 500
    return ConversionError("storage_error", f"Could not read {uri}: the Hub answered {status}.", transient)


def _coded(error: Exception, uri: str) -> ConversionError:
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    match error:
        case ConversionError():
            return error
        case errors.HFValidationError():
            return ConversionError("invalid_recipe", f"{uri} is not a valid repository name.")
        case errors.OfflineModeIsEnabled():
            message = f"Could not read {uri}: HF_HUB_OFFLINE is set. Unset it, or give the path of a downloaded copy."
            return ConversionError("storage_error", message, retryable=False)
        case errors.GatedRepoError():
            return ConversionError("access_denied", f"{uri} is gated. Ask for access on its Hub page. {_LOG_IN}.")
        case errors.RevisionNotFoundError():
            return ConversionError("source_not_found", f"{uri} names a revision that the repository does not have.")
        case _ if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            message = f"Nothing is at {uri}. Check the spelling. {_LOG_IN}, if the repository is private."
            return ConversionError("source_not_found", message)
        case _ if status in (401, 403):
            return ConversionError("access_denied", f"The Hub refused {uri} (HTTP {status}). {_LOG_IN}.")
        case _ if status:
            return _answered(status, uri)
    message = f"Could not read {uri}: {type(error).__name__}. Check the network, and HF_ENDPOINT if it is set."
    return ConversionError("storage_error", message)

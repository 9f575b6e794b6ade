"""A branch of a Hub repository as an output's place. It changes only by commits, each on a parent that it names."""

import io
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import BinaryIO, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, constants, errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from ckptforge.errors import ConversionError
from ckptforge.storage import hub_faults
from ckptforge.storage.file_names import MODEL_CARD, is_weights
from ckptforge.storage.hub import HubStore, Snapshot, fetch_snapshot, hub_api, parts_of
from ckptforge.storage.patience import PassingFault, Patience

T = TypeVar("T")
_SILENCE_SECONDS = 600
_SHORT_SILENCE_SECONDS = 30
_XET_BLOCK_BYTES = 64 * 2**20


class CardRefused(ConversionError):
    pass


class HubOutputs(HubStore):
    """A repository or branch that does not exist is an empty place, with no commit."""

    def branch(self, uri: str) -> "Branch":
        return Branch(self, uri, self._patience)

    def head(self, uri: str) -> Snapshot:
        """Look again. Until the next call, all that is read there is of this commit."""
        with self._lock:
            self._snapshots.clear()
            self._links.clear()
        return self._resolve(uri)[0]

    def _fetch(self, uri: str, repository: str, revision: str) -> Snapshot:
        def fetch() -> Snapshot:
            try:
                return fetch_snapshot(repository, revision)
            except errors.RevisionNotFoundError:
                main = fetch_snapshot(repository, "main")
                return Snapshot(repository, "", {}, {}, main.is_private, main.current_name)
            except errors.RepositoryNotFoundError:
                # Without a good token, a private repository would look empty.
                hub_faults.coded("write", uri, hub_api().whoami)
                return Snapshot(repository, "", {}, {}, True, "")

        return self._ask(uri, fetch)


class Branch:
    def __init__(self, store: HubOutputs, uri: str, patience: Patience) -> None:
        self._store, self._uri, self._patience = store, uri, patience
        self.repository, self.name, _ = parts_of(uri)
        self._api = hub_api()
        self._uploading = threading.Lock()
        self._upload_revision = "main"  # files belong to the repository, so a new branch can wait for its commit
        self._last_sign_of_life = 0.0

    def head(self) -> Snapshot:
        return self._store.head(self._uri)

    def require_writable(self, head: Snapshot) -> None:
        """Changes nothing."""
        if not head.current_name:
            return
        if head.current_name.lower() != self.repository.lower():
            raise ConversionError("invalid_recipe", f"{self._uri} has moved. Write to hf://{head.current_name}.")
        self._ask(lambda: self._preupload(CommitOperationAdd(MODEL_CARD, b"")))
        if self.name in [tag.name for tag in self._ask(lambda: self._api.list_repo_refs(self.repository)).tags]:
            raise ConversionError("invalid_recipe", f"{self._uri} names a tag. Write to a branch.")
        if head.commit:
            self._upload_revision = self.name
        else:
            self._empty_commit()

    def create_repository(self, *, private: bool) -> None:
        self._ask(lambda: self._api.create_repo(self.repository, private=private, exist_ok=True))

    def create(self) -> None:
        start = self._empty_commit()
        self._ask(lambda: self._api.create_branch(self.repository, branch=self.name, revision=start, exist_ok=True))

    def _empty_commit(self) -> str:
        """A branch that started from `main` would show another model under its name until its own commit."""
        first = self._ask(lambda: self._api.list_repo_commits(self.repository))[-1].commit_id
        if any(map(is_weights, self._ask(lambda: fetch_snapshot(self.repository, first)).sizes)):
            message = f"The first commit of hf://{self.repository} holds weights, which a new branch would show."
            raise ConversionError("output_exists", f"{message} Make the branch {self.name} yourself, and empty it.")
        return first

    def held_by_uploads(self, memory: int) -> int:
        """On a slow link, hf_xet has about three more blocks waiting. Without it, files are streamed."""
        return 0 if constants.HF_HUB_DISABLE_XET else (_blocks_on_their_way(memory) + 3) * _XET_BLOCK_BYTES

    def upload(self, name: str, file: BinaryIO, memory: int) -> CommitOperationAdd:
        """A large file is sent now, and `file` is closed. A small one travels with the commit."""
        # Read as hf_xet starts. Left alone, it has up to 64 blocks on their way.
        os.environ.setdefault("HF_XET_CLIENT_AC_MAX_UPLOAD_CONCURRENCY", str(_blocks_on_their_way(memory)))

        def send() -> CommitOperationAdd:
            return self._preupload(CommitOperationAdd(name, _Reader(file, self._note_life)))  # type: ignore[arg-type]

        with self._uploading:
            shows_bars = not are_progress_bars_disabled()
            disable_progress_bars()
            try:
                addition = self._ask(send, until_ended=True)
            finally:
                if shows_bars:
                    enable_progress_bars()
        if addition.path_or_fileobj == b"":
            file.close()
        return addition

    def addition(self, name: str, data: bytes) -> CommitOperationAdd:
        return self._ask(lambda: self._preupload(CommitOperationAdd(name, data)))

    def _preupload(self, addition: CommitOperationAdd) -> CommitOperationAdd:
        """huggingface_hub leaves out of a commit what a .gitignore names, and what the branch has at this moment."""
        self._api.preupload_lfs_files(
            self.repository, [addition], revision=self._upload_revision, gitignore_content="#"
        )
        if addition._should_ignore:
            message = f"The .gitignore of {self._uri} excludes {addition.path_in_repo}. Take it out there."
            raise ConversionError("output_exists", message)
        addition._remote_oid = None  # the commit may get another parent, whose file differs
        return addition

    def commit(
        self, parent: str, message: str, additions: Iterable[CommitOperationAdd], removed: Iterable[str]
    ) -> None:
        """One try. After a `PassingFault` the branch has moved on, or nobody knows: look at its head."""
        operations = [*additions, *(CommitOperationDelete(name, is_folder=False) for name in removed)]

        def send() -> None:
            try:
                options = {"revision": self.name, "parent_commit": parent, "commit_message": message}
                self._api.create_commit(self.repository, operations, **options)  # type: ignore[call-overload]
            except ValueError as error:
                if not str(error).startswith("Invalid metadata"):
                    raise
                raise CardRefused("invalid_recipe", f"The Hub refuses the model card of {self._uri}.") from None

        self._try(send)

    def _ask(self, request: Callable[[], T], *, until_ended: bool = False) -> T:
        return self._patience.retry(lambda: self._try(request, until_ended))

    def _try(self, request: Callable[[], T], until_ended: bool = False) -> T:
        """On a thread that can be left behind, since huggingface_hub's writes have no timeout."""
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(hub_faults.coded("write", self._uri, request))
            except BaseException as error:
                answer.set_exception(error)

        self._note_life()
        threading.Thread(target=run, name="hub", daemon=True).start()
        while not wait([answer], 0.2).done:
            if until_ended and self._patience.has_ended:
                raise ConversionError("storage_error", f"Writing {self._uri} was given up.")
            limit = _SHORT_SILENCE_SECONDS if self._patience.is_short else _SILENCE_SECONDS
            if time.monotonic() > self._last_sign_of_life + limit:
                raise PassingFault(f"Could not write {self._uri}: the Hub has been silent for {limit} s.")
        return answer.result()

    def _note_life(self) -> None:
        self._last_sign_of_life = time.monotonic()


def _blocks_on_their_way(memory: int) -> int:
    return max(2, memory // _XET_BLOCK_BYTES)


class _Reader(io.BufferedIOBase):
    """With a position of its own, so that a try which was left behind disturbs no other. Closing the file ends it."""

    def __init__(self, file: BinaryIO, on_read: Callable[[], None]) -> None:
        self._file, self._on_read, self._position = file, on_read, 0
        self._size = os.fstat(file.fileno()).st_size

    def read(self, size: int | None = -1) -> bytes:
        self._on_read()
        data = os.pread(self._file.fileno(), self._size if size is None or size < 0 else size, self._position)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

"""Publishing to the Hugging Face Hub: one commit holds the whole model, its card and its manifest.

The Hub wants a file's SHA-256 before its bytes. So each file is written to the temporary folder, uploaded and dropped,
and is nothing to anyone until the commit names it.
"""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from uuid import uuid4

from ckptforge.errors import ConversionError
from ckptforge.publication.earlier import EarlierOutput
from ckptforge.publication.hub_commits import FENCE_FILE, call_off, has_own_card
from ckptforge.publication.marker import Fence
from ckptforge.publication.model_card import Heritage, find_heritage, model_card
from ckptforge.publication.provenance import without_private_paths
from ckptforge.publication.publication import InterruptedTooLate
from ckptforge.publication.replacement import Replacement
from ckptforge.publication.target import Target
from ckptforge.recipe import Recipe
from ckptforge.schemas.manifest import Manifest
from ckptforge.schemas.messages import format_size, listing
from ckptforge.storage.file_names import MODEL_CARD, is_for_people
from ckptforge.storage.folder import coded_disk_faults
from ckptforge.storage.hub_branch import Branch, CardRefused
from ckptforge.storage.store import Receipt, Sink

if TYPE_CHECKING:
    from huggingface_hub import CommitOperationAdd

    from ckptforge.storage.hub import Snapshot

log = logging.getLogger(__name__)


class _Spool(Sink):
    """Unless it is kept for the recipe's checks it has no name, so that even a killed process leaves nothing."""

    def __init__(self, path: Path, send: Callable[[BinaryIO], "CommitOperationAdd"], *, is_kept: bool) -> None:
        self.path, self._send, self._is_kept = path, send, is_kept
        self._file: BinaryIO | None = None
        self.addition: CommitOperationAdd

    def _opened(self) -> BinaryIO:
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("x+b")
            if not self._is_kept:
                self.path.unlink()
        return self._file

    def write(self, data: memoryview) -> None:
        with coded_disk_faults("write", self.path):
            self._opened().write(data)

    def finish(self) -> None:
        with coded_disk_faults("write", self.path):
            self._opened().flush()
        self.addition = self._send(self._opened())

    def wait(self) -> Receipt:
        return Receipt("", self.addition.upload_info.sha256.hex())

    def stop(self) -> None:
        if self._file:
            with coded_disk_faults("write", self.path):
                self._file.close()


class _EarlierOnHub(EarlierOutput):
    def _present_inside(self) -> set[str]:
        """People make a repository with a card, its pictures or a licence before they fill it."""
        return {name for name in super()._present_inside() if name in self._new_names or not self._is_for_people(name)}

    def _is_for_people(self, name: str) -> bool:
        return all(map(is_for_people, self._target.reader.names_under(self._target.locate(name)) or [name]))


class HubPublication:
    """One attempt to write an output. Without a commit, it leaves at most a new and empty repository or branch."""

    files_at_once = 2  # one is written while the other is uploaded

    def __init__(self, target: Target, branch: Branch, sizes: Mapping[str, int], recipe: Recipe, fence: Fence) -> None:
        self._target, self._branch, self._sizes, self._recipe, self._fence = target, branch, sizes, recipe, fence
        self._earlier = _EarlierOnHub(target, sizes, Replacement(recipe.output.if_exists, recipe.training))
        self._attempt = uuid4().hex
        self._scratch: str | None = None
        self._heritage = Heritage()
        self._sent_on: str | None = None  # the parent of the last commit that was sent
        self.uploads: dict[str, _Spool] = {}

    def check(self) -> "Snapshot":
        """Refuse, without writing, what `open` would refuse."""
        head = self._branch.head()
        self._require_visibility(head)
        self._branch.require_writable(head)
        self._target.require_apart_from_sources([*self._sizes, self._target.manifest_name])
        self._earlier.find()
        keeps_all = bool(set(self._recipe.verify) - {"finite"})
        _require_room(sum(sorted(self._sizes.values())[0 if keeps_all else -self.files_at_once :]))
        return head

    def _require_visibility(self, head: "Snapshot") -> None:
        if self._recipe.output.private and not head.is_private:
            advice = "To publish the model for all to see, give the output `private: false`, or say --public."
            raise ConversionError("access_denied", f"hf://{head.repository} is a public repository. {advice}")

    def open(self, memory: int, *, will_verify: bool = False) -> None:
        if self._scratch:
            return
        exists = bool(self.check().current_name)
        self._fence.require()
        self._heritage = find_heritage(self._recipe, self._target.storage)
        if not exists:
            self._branch.create_repository(private=self._recipe.output.private)
            self.check()  # another may have made it first, and public
        self._scratch = scratch = tempfile.mkdtemp(prefix="ckptforge-hub-")

        def spool(name: str) -> _Spool:
            return _Spool(
                Path(scratch, name), lambda file: self._branch.upload(name, file, memory), is_kept=will_verify
            )

        self.uploads = {name: spool(name) for name in self._sizes}

    def commit(
        self,
        stored: Mapping[str, Receipt],
        verify: Callable[[Mapping[str, str]], None],
        make_manifest: Callable[[], Manifest],
    ) -> Manifest:
        """The Hub serves no file before its commit, so `verify` reads the copies that were uploaded."""
        verify({name: str(spool.path) for name, spool in self.uploads.items()})
        manifest = without_private_paths(make_manifest(), buckets_too=True)
        stamps = {file.name: file.sha256 for file in manifest.files}
        if damaged := [name for name in stamps if stored[name].stamp != stamps[name]]:
            message = f"{listing(damaged)} changed in {tempfile.gettempdir()} before the upload. Check that disk."
            raise ConversionError("verification_failed", message)
        manifest = manifest.model_copy(update={"attempt": self._attempt, "stamps": stamps})
        patience = self._target.storage.patience
        try:
            return patience.retry(lambda: self._try_commit(manifest))
        except BaseException as failure:
            patience.end()
            published = self._settle()
            if published is None or not isinstance(failure, Exception | KeyboardInterrupt):
                raise
            if isinstance(failure, KeyboardInterrupt):
                raise InterruptedTooLate(published) from None
            return published

    def _try_commit(self, manifest: Manifest) -> Manifest:
        target, branch = self._target, self._branch
        if not (head := branch.head()).commit:
            branch.create()
            head = branch.head()
        if (found := target.manifest()) and self._is_own(found):  # its reply was lost, or a stale attempt came first
            return found
        self._require_visibility(head)
        earlier = self._earlier.find()
        additions = [spool.addition for spool in self.uploads.values()]
        published = manifest
        if MODEL_CARD not in head.sizes or has_own_card(target, earlier.manifest):
            card = model_card(manifest, target.uri, self._heritage).encode()
            additions.append(branch.addition(MODEL_CARD, card))
            stamps = {**manifest.stamps, MODEL_CARD: hashlib.sha256(card).hexdigest()}
            published = manifest.model_copy(update={"stamps": stamps})
        additions.append(branch.addition(target.manifest_name, published.to_bytes()))
        stale = {*earlier.versions, FENCE_FILE}.intersection(head.sizes) - {*self._sizes, target.manifest_name}
        self._fence.require()  # after the parent was chosen, so that whoever takes the job can still move the branch
        self._sent_on = head.commit
        try:
            branch.commit(head.commit, _summary(manifest), additions, sorted(stale))
        except ConversionError as error:
            if not error.retryable:  # the Hub has said no
                self._sent_on = None
            if not (isinstance(error, CardRefused) and self._heritage.metadata):
                raise
            log.warning("The Hub refuses what the base's model card says, so the new card leaves that out.")
            self._heritage = Heritage(self._heritage.base)
            return self._try_commit(manifest)
        return published

    def _is_own(self, manifest: Manifest) -> bool:
        return manifest.attempt == self._attempt or (manifest.job_id or "") == self._fence.job_id

    def _settle(self) -> Manifest | None:
        try:
            return call_off(self._target, self._branch, self._is_own, self._sent_on) if self._sent_on else None
        except ConversionError as failure:
            log.warning("%s The commit to %s may still arrive, whole.", failure, self._target.uri)
            return None

    def close(self) -> None:
        try:
            for spool in self.uploads.values():
                spool.stop()
        finally:
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)


def _summary(manifest: Manifest) -> str:
    step = manifest.training and manifest.training.step
    return f"Convert {f'step {step}' if isinstance(step, int) else 'a checkpoint'} with ckptforge"


def _require_room(needed: int) -> None:
    folder = tempfile.gettempdir()
    if needed > (free := shutil.disk_usage(folder).free):
        message = f"Files wait in {folder} for their upload: {format_size(needed)}, where {format_size(free)} are free."
        raise ConversionError("storage_error", f"{message} Set TMPDIR, or lower `max_shard_size`.", retryable=False)

"""An attempt's uploads, from which its commit is made. Nothing here changes what a loader reads."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

from ckptforge.errors import ConversionError
from ckptforge.publication.barriers import BARRIER, Age, hidden_name, needing_barriers, side_files
from ckptforge.publication.commit import Commit
from ckptforge.publication.earlier import Found
from ckptforge.publication.marker import Marker
from ckptforge.publication.shelf import Slot
from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import Manifest
from ckptforge.storage.file_names import leads_to_weights
from ckptforge.storage.store import Receipt, Upload


class Drafts:
    def __init__(self, target: Target, marker: Marker, sizes: Mapping[str, int]) -> None:
        self._target, self._marker, self._sizes = target, marker, sizes
        self.memory = 0  # about what the uploads may buffer together
        self._opened: dict[str, Upload] = {}
        self._hidden: dict[str, str] = {}  # the files that are written under a hidden name first
        self._held_back: list[str] = []  # those of them that get no upload under their own
        self._uses_barriers = False
        self.checks_hidden_copies = False  # an open upload in a bucket cannot be read

    @property
    def uploads(self) -> dict[str, Upload]:
        places = {name: self._hidden.get(name, name) for name in self._sizes}
        return {name: self._opened[place] for name, place in places.items() if place in self._opened}

    def begin(self, name: str, size: int = 0, purpose: str = "") -> None:
        upload = self._target.store.begin(self._target.locate(name), size, self._marker.attempt + purpose, self.memory)
        self._opened[name], self._marker.upload_ids[name] = upload, upload.id

    def begin_files(self, *, replaces: bool, will_verify: bool, shelved: Collection[str]) -> None:
        target, sizes = self._target, self._sizes
        self._uses_barriers = replaces and any(map(leads_to_weights, sizes))
        self._held_back = side_files(sizes) if self._uses_barriers else []
        self.checks_hidden_copies = will_verify and target.store.commits_by != "rename"
        hidden = sizes.keys() - shelved if self.checks_hidden_copies else self._held_back
        self._hidden = {name: self._hidden_name("new", name) for name in hidden}
        elsewhere = {*self._held_back, *(() if self.checks_hidden_copies else shelved)}
        wanted = {name: size for name, size in sizes.items() if name not in elsewhere}
        wanted |= {target.manifest_name: 0} | {self._hidden[name]: sizes[name] for name in hidden}
        target.store.for_each(lambda name: self.begin(name, wanted[name]), wanted)

    def take_in(self, slots: Mapping[str, Slot]) -> None:
        """The shards from the shelf, once all are stored."""
        for name, slot in slots.items():
            self._opened[slot.name] = slot.join(self._target, self._sizes[name], self.memory)
            if slot.name != name:
                self._hidden[name] = slot.name

    def verified(
        self, stored: Mapping[str, Receipt], verify: Callable[[Mapping[str, str]], None]
    ) -> dict[str, Receipt]:
        """The receipts of the files that go straight to their names, once all have passed."""
        target, uploads = self._target, self.uploads
        target.store.for_each(lambda name: self._keep(self._hidden[name], stored[name]), self._hidden)
        places = {name: upload.readable_at or upload.uri for name, upload in uploads.items()}
        verify(places | {name: uploads[name].uri for name in self._hidden})
        direct = [name for name in self._sizes if name not in self._held_back]
        return {name: self._copy(self._hidden[name], name) if name in self._hidden else stored[name] for name in direct}

    def as_commit(
        self, receipts: Mapping[str, Receipt], manifest: Manifest, earlier: Found, record_uploads: Callable[[], None]
    ) -> tuple[Commit, Manifest]:
        """A side file that does not change is left as it is. The manifest gains what tells its files from others."""
        target, attempt = self._target, self._marker.attempt
        barred = needing_barriers(earlier.manifest, earlier.versions, manifest) if self._uses_barriers else []
        barriers = self._barriers(barred, earlier.versions, record_uploads) if barred else {}
        kept = set(self._held_back).difference(barred)
        old_stamps = earlier.manifest.stamps if earlier.manifest else {}
        stamps = {name: receipt.stamp for name, receipt in receipts.items()}
        stamps |= {name: stamp for name, stamp in old_stamps.items() if name in kept}
        manifest = manifest.model_copy(update={"attempt": attempt, "stamps": stamps})
        commit = Commit(
            attempt=attempt,
            receipts={**receipts, target.manifest_name: self.write(target.manifest_name, manifest.to_bytes())},
            replaced={name: version for name, version in earlier.versions.items() if name not in kept},
            barriers=barriers,
            behind_barriers=[name for name in barred if name in self._sizes],
        )
        return commit, manifest

    def _barriers(
        self, names: Collection[str], present: Iterable[str], record_uploads: Callable[[], None]
    ) -> dict[str, Receipt]:
        store = self._target.store
        old = {name: self._hidden_name("old", name) for name in present if name in names}
        store.for_each(lambda name: self.begin(name, len(BARRIER), "-barrier"), names)
        store.for_each(self.begin, old.values())
        record_uploads()
        store.for_each(lambda name: self._keep(old[name], self._copy(name, old[name])), old)
        return dict(zip(names, store.for_each(lambda name: self.write(name, BARRIER), names), strict=True))

    def write(self, name: str, data: bytes) -> Receipt:
        upload = self._opened[name]
        upload.write(memoryview(data))
        upload.finish()
        return upload.wait()

    def _hidden_name(self, age: Age, name: str) -> str:
        return hidden_name(self._marker.attempt, age, name)

    def _copy(self, original: str, name: str) -> Receipt:
        if (entry := self._target.store.stat(self._target.locate(original))) is None:
            raise self._lost(original)
        return self._opened[name].copy(entry)

    def _keep(self, hidden: str, receipt: Receipt) -> None:
        if not self._target.store.complete(self._target.locate(hidden), receipt):
            raise self._lost(hidden)
        self._target.sync([hidden])

    def _lost(self, name: str) -> ConversionError:
        message = f"{self._target.locate(name)} was removed, or its upload dropped. Convert again."
        return ConversionError("storage_error", message)

    def stop(self) -> None:
        for upload in self._opened.values():
            with suppress(ConversionError):
                upload.stop()

"""The uploads of a large output's shards. Unlike an attempt's others, any process may fill them, and they outlast it.

That is safe because a shard is nothing to a loader until an index names it. Only a commit record can bring that about,
and each attempt has its own.
"""

import secrets
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel, ConfigDict, Field

from ckptforge.errors import ConversionError, tolerating
from ckptforge.publication.barriers import hidden_folder, hidden_name
from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import WrittenFile
from ckptforge.storage import Storage
from ckptforge.storage.reading import describe_change
from ckptforge.storage.store import Upload


class Slot(BaseModel):
    """One upload, for one writer. A shard that is written again gets another."""

    model_config = ConfigDict(frozen=True)

    name: str  # the shard's own, or a hidden one where it has to be read before it is published
    upload_id: str
    token: str

    def join(self, target: Target, size: int, memory: int) -> Upload:
        return target.store.begin(target.locate(self.name), size, self.token, memory, self.upload_id)

    def abort(self, target: Target) -> None:
        target.store.abort(target.locate(self.name), self.upload_id)


class Shelf(BaseModel):
    """It is listed in the marker of each attempt that uses it, and goes with the last of them."""

    id: str = Field(default_factory=lambda: secrets.token_hex(16), pattern="^[0-9a-f]+$")
    digest: str  # of all that the shards' bytes depend on
    tag: str | None = Field(pattern="^[0-9a-f]+$")  # in their names
    slots: dict[str, Slot] = Field(default_factory=dict)

    def hidden_name(self, name: str) -> str:
        return hidden_name(self.id, "new", name)

    def reopen(self, target: Target, sizes: Mapping[str, int], *, hidden: bool) -> dict[str, Slot]:
        """Whoever is still writing these shards is stopped."""
        token = secrets.token_hex(16)

        def reopened(shard: str) -> Slot:
            if shard in self.slots:
                self.slots[shard].abort(target)
            name = self.hidden_name(shard) if hidden else shard
            upload = target.store.begin(target.locate(name), sizes[shard], token, 0)
            self.slots[shard] = Slot(name=name, upload_id=upload.id, token=token)
            return self.slots[shard]

        return dict(zip(sizes, target.store.for_each(reopened, sizes), strict=True))

    def damaged_among(self, target: Target, shards: Collection[WrittenFile], at_once: int) -> list[str]:
        """A power cut or a bad copy can leave a file its size and time. A bucket checks its parts by itself."""

        def require_wanted(_: int) -> None:
            if target.storage.patience.has_ended:
                raise ConversionError("storage_error", f"Writing {target.uri} was given up.")

        def is_whole(shard: WrittenFile) -> bool:
            if (place := self.slots[shard.name].join(target, shard.size, 0).readable_at) is None:
                return True
            with tolerating("source_changed", "storage_error"):
                file = Storage().file(place)
                return file is not None and not describe_change(file, shard, require_wanted)
            return False

        threads = ThreadPoolExecutor(at_once, "check")
        try:
            return [shard.name for shard, whole in zip(shards, threads.map(is_whole, shards), strict=True) if not whole]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # an interrupt does not wait for the end of a shard

    def clear(self, target: Target, others: Collection["Shelf"], *, is_published: bool = False) -> None:
        """Remove what none of the `others`, the same shelf in other markers, lists."""
        wanted = {slot for other in others for slot in other.slots.values()}
        if not is_published:
            target.store.for_each(lambda slot: slot.abort(target), set(self.slots.values()) - wanted)
        if not others:
            target.store.delete_tree(target.locate(hidden_folder(self.id)))

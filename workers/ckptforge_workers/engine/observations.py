"""What a pass over some shards finds besides their bytes. The commit needs it of all, whoever wrote them."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Iterator
from uuid import uuid4

from pydantic import BaseModel, TypeAdapter

from ckptforge.storage.watch import Identity, only_links_changed
from ckptforge_workers.engine.conversion import Prepared
from ckptforge_workers.engine.runtime import peak_memory
from ckptforge_workers.quantization.encoding import Encoded
from ckptforge_workers.streaming.files import Values
from ckptforge_workers.tensors.checksums import PartlyRead, check_together, partly_read

_PARTS = TypeAdapter(list[PartlyRead])


class Observed(BaseModel):
    id: str  # shards that were written side by side carry the same one
    warnings: list[str]
    samples: list[dict[str, tuple[float, ...]]]  # of each step
    quantization_errors: dict[str, float]
    checksums: str  # packed, since a rank's partition has one CRC and can feed every shard
    sources: Identity
    bytes_read: int
    peak_memory: int

    def partly_read(self) -> list[PartlyRead]:
        return _PARTS.validate_json(zlib.decompress(b64decode(self.checksums)))


class Observer:
    """Tells each thing once."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self._storage = prepared, prepared.options.storage
        self._planned_warnings = len(prepared.model.findings.warnings)
        self._told: set[object] = set()  # only what was still so the last time
        self._bytes_told = 0
        self._written: set[str] = set()
        self._own: set[str] = set()

    def after_writing(self, names: Collection[str]) -> Observed:
        model = self._prepared.model
        # If a shard is written again, its first receipt was dropped, with all that it told.
        told, self._told = self._told if self._written.isdisjoint(names) else set(), set()

        def is_new(*key: object) -> bool:
            self._told.add(key)
            return key not in told

        self._written.update(names)
        self._own.add(own := uuid4().hex)
        bytes_read, self._bytes_told = self._storage.bytes_read - self._bytes_told, self._storage.bytes_read
        samples = [
            {key: sample for key, sample in of_step.items() if is_new(step, key)}
            for step, of_step in enumerate(model.samples)
        ]
        checksums = [
            part._replace(runs=runs)
            for part in partly_read(self._storage)
            if (runs := [run for run in part.runs if is_new(part.uri, run)])
        ]
        return Observed(
            id=own,
            warnings=model.findings.warnings[self._planned_warnings :],
            samples=samples,
            quantization_errors={name: tensor.error for name, tensor in self._encoded(names)},
            checksums=b64encode(zlib.compress(_PARTS.dump_json(checksums))).decode(),
            sources=self._sources(),
            bytes_read=bytes_read,
            peak_memory=peak_memory(),
        )

    def may_be_of_other_sources(self, observed: Observed) -> bool:
        """Whether a local file has been touched since. Its inode alone says nothing, as machines may differ in that."""
        then, now = observed.sources, self._sources()
        return observed.id not in self._own and then[-1] != now[-1] and not only_links_changed(then, now)

    def take_in(self, observations: Iterable[Observed]) -> None:
        """Make the preparation as if its own pass had found all this. Raises if a source fails its checksum."""
        prepared, distinct = self._prepared, {observed.id: observed for observed in observations}.values()
        encoded = dict(self._encoded(prepared.files))
        for observed in distinct:
            prepared.model.findings.take_in(observed.warnings)
            for own, others in zip(prepared.model.samples, observed.samples, strict=True):
                own.update(others)
            for name, error in observed.quantization_errors.items():
                encoded[name].error = error
            prepared.others_peak_memory = max(prepared.others_peak_memory, observed.peak_memory)
        self._storage.count_read(sum(observed.bytes_read for observed in distinct) - self._bytes_told)
        check_together((part for observed in distinct for part in observed.partly_read()), self._storage)

    def _sources(self) -> Identity:
        return self._storage.identity(self._prepared.blueprint.sources)

    def _encoded(self, files: Iterable[str]) -> Iterator[tuple[str, Encoded]]:
        for file in files:
            for piece in self._prepared.files[file].pieces:
                if isinstance(piece, Values) and isinstance(piece.tensor, Encoded):
                    yield piece.name, piece.tensor

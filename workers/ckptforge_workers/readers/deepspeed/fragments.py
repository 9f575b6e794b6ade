"""Stage 3's model states, one for each rank: they record the step, and hold the frozen tensors' fragments."""

import threading
from array import array
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

from ckptforge.errors import tolerating
from ckptforge.storage import File
from ckptforge_workers.readers.deepspeed.fields import Shapes, Tensors
from ckptforge_workers.readers.deepspeed.files import TagFiles, not_one_save
from ckptforge_workers.readers.deepspeed.model_states import ModelStates
from ckptforge_workers.readers.deepspeed.partitions import require_alike, share_of, wrong_size
from ckptforge_workers.readers.deepspeed.refusals import unsupported
from ckptforge_workers.readers.torch_save.zips import Zip, ZipEntry
from ckptforge_workers.tensors import Stored, striped
from ckptforge_workers.tensors.checksums import Checksum, TransientChecksum


class _Rank(NamedTuple):
    file: File
    places: Sequence[int]  # three for each frozen tensor: its fragment's offset, and its zip entry's offset and size
    crcs: Sequence[int]  # of those entries; 0 for none
    begun: dict[int, Checksum]


def read_frozen(files: TagFiles, first: ModelStates, part: int, wanted: bool) -> Tensors:
    """Check that every rank's model states are of one save, and join the frozen tensors if they are `wanted`."""
    found = files.by_rank("rank_model", part)
    shapes = first.frozen if wanted else {}
    samples = _fragments(first, shapes)
    if first.zero_config["zero_quantized_nontrainable_weights"].value and not all(item.is_float for item in samples):
        raise unsupported(files, "quantized frozen weights", "Set `trainable_only`, and add the rest in a second job.")
    known: dict[object, Sequence[int]] = {}
    turns: dict[object, threading.Lock] = {}

    def read_rank(file: File) -> _Rank:
        entries = _entries(file, 0 if shapes else 1)  # with no fragment to find, only the pickle matters
        layout = _layout(entries) or file
        with turns.setdefault(layout, threading.Lock()):
            if layout not in known:
                known[layout] = checked_offsets(first if file.uri == first.file.uri else ModelStates(file, files))
        return _Rank(file, known[layout], _crcs(entries, known[layout][::3]), {})

    def checked_offsets(states: ModelStates) -> Sequence[int]:
        states.require_same_save(first)
        if (states.groups, states.frozen) != (first.groups, first.frozen):
            raise not_one_save(f"{states.file.uri} and {first.file.name} list different parameters.")
        fragments = _fragments(states, shapes)
        for fragment, sample in zip(fragments, samples, strict=True):
            require_alike(fragment, sample)
        places = array("q")
        for fragment in fragments:
            places.extend((fragment.offset, *(fragment.checksum.span if fragment.checksum else (0, 0))))
        return places

    ranks = files.folder.read_each(read_rank, list(found.values()))
    files.require_ranks(found, first.world, part, "model_states.pt", "Copy every node's files there.")
    return {
        name: striped(_Fragments(ranks, index, sample), 0, shape)
        for index, ((name, shape), sample) in enumerate(zip(shapes.items(), samples, strict=True))
    }


def _fragments(states: ModelStates, shapes: Shapes) -> list[Stored]:
    stored = states.root["frozen_param_fragments"]
    fragments = [stored[name].flat() for name in shapes]
    for fragment, shape in zip(fragments, shapes.values(), strict=True):
        if fragment.numel != share_of(shape, states.world):
            raise wrong_size(fragment, share_of(shape, states.world))
    return fragments


def _entries(file: File, most: int) -> dict[str, ZipEntry]:
    with tolerating("corrupt_checkpoint"):
        return Zip(file, most_entries=most).entries
    return {}  # parsing it will say what it is


def _crcs(entries: dict[str, ZipEntry], offsets: Sequence[int]) -> Sequence[int]:
    ordered = sorted((entry.header_offset, entry.crc) for entry in entries.values())
    return array("I", (ordered[bisect(ordered, (offset, 0)) - 1][1] if ordered else 0 for offset in offsets))


def _layout(entries: dict[str, ZipEntry]) -> object:
    """Equal for files with one pickle and the same entries in the same places, as most ranks' are.

    Only the first of such files is parsed, which saves ranks x tensors of work. None if there is no telling.
    """
    checksums = tuple(entry.crc for name, entry in entries.items() if name.endswith("/data.pkl") and entry.crc)
    places = tuple(
        (name.partition("/")[2], len(name), entry.header_offset, entry.size, entry.compressed)
        for name, entry in entries.items()
    )
    return (checksums, hash(places)) if checksums else None


class _Fragments(Sequence[Stored]):
    """One tensor's fragment on each rank, made when asked for: ranks x tensors of them would fill memory."""

    def __init__(self, ranks: Sequence[_Rank], index: int, sample: Stored) -> None:
        self._ranks, self._index, self._sample = ranks, index, sample

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: int) -> Stored:  # type: ignore[override]  # it is never sliced
        file, places, crcs, begun = self._ranks[rank]
        offset, start, size = places[3 * self._index : 3 * self._index + 3]
        checksum = TransientChecksum(begun, file, (start, size), crcs[self._index]) if size else None
        return Stored(file, offset, self._sample.shape, self._sample.dtype, checksum)

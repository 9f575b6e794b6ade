"""Unpickles `.metadata` at any size. It has two records for each chunk, and a large run has millions of chunks.

The file is read through a window. A first pass finds the few objects that are referred to again, and only those are
remembered. Records that are spelled as torch spells them are taken whole by a pattern, and go into arrays; any other
is left to the ordinary machine, which is slower and gives the same.
"""

import pickle
import re
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from ckptforge import limits
from ckptforge.storage import File
from ckptforge_workers.readers.torch_save.pickles import Global, Machine
from ckptforge_workers.readers.torch_save.torch_pickle import BUILDERS, as_shape
from ckptforge_workers.tensors import Shape

WINDOW_BYTES = 8 * 2**20
_MOST_FRAGMENTS = 200_000
_FRAMED = re.compile(rb"\x80[\x04\x05]\x95")
# Megatron appends every rank's plan, which repeats all chunks. The saved object is closed before that attribute.
_UNWANTED_REST = b"\x8c\x0fall_local_plans\x94"
_CLOSING = pickle.SETITEMS + pickle.BUILD + pickle.STOP

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J...[\0-\x7f]|\x8a\x05....[\0-\x7f]|\x8a\x06.....[\0-\x7f])"
_BITS_BEFORE_A_NUMBER = dict.fromkeys(b"KMJ", 8) | {pickle.LONG1[0]: 16}
_TEXT = rb"(?:%b|\x8c.[ -~]*+\x94)" % _GET
_SIZE = rb"%b(?:(?:\)|\(?%b{1,16}+[\x85-\x87t]\x94)\x85\x94R\x94)?+" % (_GET, _INT)
_NEW = rb"\)\x81\x94\}\x94\("  # an object and its attributes' dict, both remembered; "ub" ends it
_CHUNK = re.compile(_GET + _NEW + (_GET + _SIZE) * 2 + b"ub", re.DOTALL)
_KEY = b"(%b)" % _GET
_INDEX = rb"%b%b%b(%b)%b(?:N|%b)%b(%b)ub" % (_KEY, _NEW, _KEY, _TEXT, _KEY, _INT, _KEY, _SIZE)
_INFO = rb"%b%b%b(%b)%b(%b)%b(%b)ub" % (_KEY, _NEW, _KEY, _TEXT, _KEY, _INT, _KEY, _INT)
_PLACE = re.compile(_INDEX + _INFO, re.DOTALL)
_KEY_GROUPS, _VALUE_GROUPS = (1, 2, 4, 5, 7, 8, 10, 12), (3, 6, 9, 11, 13)
_INDEX_KEYS = (Global("torch.distributed.checkpoint.metadata.MetadataIndex"), "fqn", "index", "offset")
_INFO_KEYS = (Global("torch.distributed.checkpoint.filesystem._StorageInfo"), "relative_path", "offset", "length")


class Places:
    """Where each chunk lies. An entry's rows are the numbers of a corner and of a file, an offset and a length."""

    def __init__(self) -> None:
        self.rows: dict[str, array[int]] = {}
        self.corners: dict[Shape, int] = {}
        self.files: dict[str, int] = {}

    def add(self, name: str, corner: Shape, file: str, offset: int, length: int) -> None:
        rows = self.rows.get(name)
        if rows is None:
            rows = self.rows[name] = array("q")
        corners, files = self.corners, self.files
        rows.extend((corners.setdefault(corner, len(corners)), files.setdefault(file, len(files)), offset, length))


def read_records(file: File) -> tuple[Any, Places]:
    """The saved object, and the places that were taken out of its `storage_data`."""
    limits.require_within(file.size, limits.DCP_METADATA_BYTES, f"The size of {file.uri}")
    machine = _RecordMachine(file)
    return machine.load(file.uri, limits.DCP_PICKLE_OBJECTS), machine.places


class _Memo:
    """Stands in for the machine's list, and keeps only the entries with the `wanted` numbers."""

    def __init__(self, wanted: set[int], kept: dict[int, Any]) -> None:
        self.count, self.kept = 0, kept
        self._wanted = wanted
        self._ahead = sorted(wanted, reverse=True)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> Any:
        return self.kept[number]

    def __setitem__(self, number: int, value: Any) -> None:
        if number in self._wanted:
            self.kept[number] = value

    def append(self, value: Any) -> None:
        self[self.count] = value
        self.count += 1

    def extend(self, gaps: list[None]) -> None:
        self.count += len(gaps)

    def spare(self) -> int:
        """How many entries come before the next that is wanted."""
        while self._ahead and self._ahead[-1] < self.count:
            self._ahead.pop()
        return self._ahead[-1] - self.count if self._ahead else 2**62


class _Fragment(NamedTuple):
    value: Any
    remembered: int  # how many numbers of the memo it takes up


class _Fragments(dict[bytes, _Fragment]):
    """Runs of instructions that make one value. Layers are alike, so most of them come again and again."""

    def __init__(self, kept: dict[int, Any], check: Callable[[Any], object]) -> None:
        self._kept, self._check = kept, check

    def __missing__(self, code: bytes) -> _Fragment:
        machine = Machine(code + pickle.STOP, 0, BUILDERS, _no_storages)
        machine.memo = cast(list[Any], _Memo(set(), self._kept))
        if not machine.run(len(code) + 1) or machine.position != machine.size or len(machine.stack) != 1:
            raise ValueError
        self._check(machine.stack[0])
        if len(self) >= _MOST_FRAGMENTS:
            self.clear()
        fragment = self[code] = _Fragment(machine.stack[0], len(machine.memo))
        return fragment


class _RecordMachine(Machine):
    def __init__(self, file: File) -> None:
        self._file = file
        head = file.read(0, min(file.size, WINDOW_BYTES))
        if not _FRAMED.match(head) and len(head) < file.size:  # only between frames can the window move
            head = file.read_all(limits.PICKLE_BYTES)
        self._end, wanted = _survey(file, head)
        self._unread = min(len(head), self._end)
        super().__init__(self._closed(head[: self._end]), 0, BUILDERS, _no_storages)
        self._memo = _Memo(wanted, {})
        self.memo = cast(list[Any], self._memo)
        self._objects = _Fragments(self._memo.kept, lambda _: None)
        self._texts = _Fragments(self._memo.kept, as_text)
        self._sizes = _Fragments(self._memo.kept, as_shape)
        self._keys: tuple[bytes, ...] = ()
        self.places = Places()

    def _closed(self, data: bytes) -> bytes:
        return data + _CLOSING if self._unread == self._end < self._file.size else data

    def frame(self) -> None:
        length = self.number(8)
        if self._unread < self._end and self.size - self.position < length + WINDOW_BYTES // 8:
            more = self._file.read(self._unread, min(WINDOW_BYTES, self._end - self._unread))
            self._unread += len(more)
            self.move_to(self._closed(self.data[self.position : self.size] + more))

    def build(self) -> None:
        """An object has ended, so a run of records may follow."""
        super().build()
        try:
            self._take_chunks()
            self._take_places()
        except (KeyError, TypeError, ValueError):
            pass  # nothing of that record was taken, and the machine will judge it

    def _take_chunks(self) -> None:
        memo, spare = self._memo, self._memo.spare()
        while found := _CHUNK.match(self.data, self.position):
            chunk, remembered = self._objects[found[0]]
            if (spare := spare - remembered) < 0:
                return
            self.stack.append(chunk)
            memo.count += remembered
            self.position = found.end()

    def _take_places(self) -> None:
        memo, spare = self._memo, self._memo.spare()
        while found := _PLACE.match(self.data, self.position):
            keys = found.group(*_KEY_GROUPS)
            if keys != self._keys and tuple(self._objects[key].value for key in keys) != _INDEX_KEYS + _INFO_KEYS:
                return
            self._keys = keys
            name_code, corner_code, file_code, offset, length = found.group(*_VALUE_GROUPS)
            name, corner, file = self._texts[name_code], self._sizes[corner_code], self._texts[file_code]
            remembered = 4 + name.remembered + corner.remembered + file.remembered
            if (spare := spare - remembered) < 0:
                return
            offset = int.from_bytes(offset, "little") >> _BITS_BEFORE_A_NUMBER[offset[0]]
            length = int.from_bytes(length, "little") >> _BITS_BEFORE_A_NUMBER[length[0]]
            self.places.add(name.value, corner.value, file.value, offset, length)
            memo.count += remembered
            self.position = found.end()


def _survey(file: File, head: bytes) -> tuple[int, set[int]]:
    """Where the wanted part ends, and every number that it may ask the memo for, with a few that only look so."""
    wanted, offset, data = set(range(256)), 0, head
    while True:
        end = data.find(_UNWANTED_REST)
        codes = np.frombuffer(data, np.uint8, end if end >= 0 else -1)
        after = np.flatnonzero(codes[:-4] == pickle.LONG_BINGET[0])[:, None] + np.arange(1, 5)
        numbers = np.unique(codes[after].view("<u4"))
        wanted.update(numbers[numbers < file.size].tolist())
        if end >= 0 or offset + len(data) == file.size:
            return (offset + end if end >= 0 else file.size), wanted
        offset += len(data) - len(_UNWANTED_REST)
        data = file.read(offset, min(WINDOW_BYTES, file.size - offset))


def as_text(value: Any) -> str:
    if not isinstance(value, str) or len(value) > limits.NAME_LENGTH:
        raise TypeError
    return value


def _no_storages(_identity: Any) -> None:
    raise ValueError

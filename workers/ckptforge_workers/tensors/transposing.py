"""The transpose of a matrix of any size. Each of its rows needs all of the source's, so it is made in bands."""

from __future__ import annotations

import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

from ckptforge_workers.tensors.lazy import LazyTensor, Range
from ckptforge_workers.tensors.on_demand import Device, torch
from ckptforge_workers.tensors.passes import row_tiles

_BAND_BYTES = 16 * 2**20
_KEPT_BYTES = 2 * _BAND_BYTES


class Transposer:
    """A band lives while a block in flight needs it. The latest few are kept longer, for those who read bit by bit."""

    def __init__(self) -> None:
        self._bands: WeakValueDictionary[tuple[LazyTensor, int], _Band] = WeakValueDictionary()
        self._latest: OrderedDict[_Band, None] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def __call__(self, matrix: LazyTensor) -> LazyTensor:
        return _Transposed(matrix, self)

    def band(self, matrix: LazyTensor, columns: range) -> _Band:
        with self._lock:
            return self._bands.setdefault((matrix, columns.start), _Band(matrix, columns, self))

    def keep(self, band: _Band) -> None:
        with self._lock:
            self._bytes += 0 if band in self._latest else band.nbytes
            self._latest[band] = None
            self._latest.move_to_end(band)
            while len(self._latest) > 1 and self._bytes > _KEPT_BYTES:
                self._bytes -= self._latest.popitem(last=False)[0].nbytes


class _Band(LazyTensor):
    """Some columns, as rows. It costs one pass over the matrix."""

    copies = 0

    def __init__(self, matrix: LazyTensor, columns: range, transposer: Transposer) -> None:
        super().__init__((len(columns), matrix.shape[0]), matrix.dtype)
        self._matrix, self._columns, self._transposer = matrix, slice(columns.start, columns.stop), transposer
        self._value: torch.Tensor | None = None
        self._lock = threading.Lock()

    def inputs(self, start: int, stop: int) -> list[Range]:
        return []

    def bytes_to_read(self, start: int, stop: int) -> int:
        return self._matrix.bytes_to_read(0, self._matrix.numel)

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: Device) -> torch.Tensor:
        self._transposer.keep(self)
        with self._lock:
            if self._value is None:
                value = torch.empty(self.shape, dtype=self.dtype.in_torch)
                for rows, tile in row_tiles(self._matrix):
                    value[:, rows] = tile[:, self._columns].T
                self._value = value.view(-1)
            return self._value[start:stop]


class _Transposed(LazyTensor):
    def __init__(self, matrix: LazyTensor, transposer: Transposer) -> None:
        super().__init__(matrix.shape[::-1], matrix.dtype)
        self._matrix, self._transposer = matrix, transposer

    def inputs(self, start: int, stop: int) -> list[Range]:
        rows = max(1, _BAND_BYTES // (self.shape[1] * self.dtype.itemsize))
        size, ranges = rows * self.shape[1], []
        for number in range(start // size, -(-stop // size)):
            band = self._transposer.band(self._matrix, range(self.shape[0])[number * rows :][:rows])
            ranges.append(Range(band, max(0, start - number * size), min(size, stop - number * size)))
        return ranges

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: Device) -> torch.Tensor:
        return torch.cat(values)

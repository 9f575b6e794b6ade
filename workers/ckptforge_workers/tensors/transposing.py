"""The transpose of a matrix of any size. Each of its rows needs all of the source's, so bands of them are kept."""

import threading
from collections import OrderedDict

import torch

from ckptforge_workers.tensors.lazy import LazyTensor, Range
from ckptforge_workers.tensors.passes import row_tiles

_BAND_BYTES = 16 * 2**20
_KEPT_BYTES = 3 * _BAND_BYTES


class Transposer:
    """All the transposes that one of these makes share its fixed memory."""

    def __init__(self) -> None:
        self._bands: OrderedDict[tuple[LazyTensor, int], torch.Tensor] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def __call__(self, matrix: LazyTensor) -> LazyTensor:
        return _Transposed(matrix, self)

    def band(self, matrix: LazyTensor, first: int, count: int) -> torch.Tensor:
        """These columns, as rows. It costs one pass over the matrix."""
        with self._lock:
            if (matrix, first) not in self._bands:
                shape = min(count, matrix.shape[1] - first), matrix.shape[0]
                self._bytes += shape[0] * shape[1] * matrix.dtype.itemsize
                while self._bands and self._bytes > _KEPT_BYTES:
                    self._bytes -= self._bands.popitem(last=False)[1].nbytes
                band = torch.empty(shape, dtype=matrix.dtype)
                for rows, tile in row_tiles(matrix):
                    band[:, rows] = tile[:, first : first + count].T
                self._bands[matrix, first] = band
            self._bands.move_to_end((matrix, first))
            return self._bands[matrix, first]


class _Transposed(LazyTensor):
    def __init__(self, matrix: LazyTensor, transposer: Transposer) -> None:
        super().__init__(matrix.shape[::-1], matrix.dtype)
        self._matrix, self._transposer = matrix, transposer

    def inputs(self, start: int, stop: int) -> list[Range]:
        return []

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: torch.device) -> torch.Tensor:
        rows = max(1, _BAND_BYTES // (self.shape[1] * self.dtype.itemsize))
        size, parts = rows * self.shape[1], []
        for number in range(start // size, -(-stop // size)):
            band = self._transposer.band(self._matrix, number * rows, rows).view(-1)
            parts.append(band[max(0, start - number * size) : stop - number * size])
        return torch.cat(parts)

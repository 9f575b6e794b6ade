"""For each term, the set of jobs that have it, as bits.

A join of ordinary indexes walks one filter's jobs until enough pass the others, which is all of them when few do.
Bits are intersected a block at a time, so a search costs the same however its filters overlap.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from sqlalchemy import bindparam, delete, select

from ckptforge.ledger.database import Transaction
from ckptforge.ledger.tables import bitmaps

_BLOCK = 2**15  # serials in one row
_TERMS_AT_ONCE = 5000  # below both databases' limits on parameters
_Places = dict[int, dict[str, list[int]]]  # by block and term
_OF_TERMS = select(bitmaps).where(bitmaps.c.term.in_(bindparam("terms", expanding=True)))


def number_of(term: str) -> int:
    """A term may be too long for an index."""
    return int.from_bytes(hashlib.blake2b(term.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


@dataclass(frozen=True)
class Serials:
    blocks: dict[int, int]

    @classmethod
    def of(cls, serials: Iterable[int]) -> Self:
        blocks: dict[int, int] = defaultdict(int)
        for serial in serials:
            blocks[serial // _BLOCK] |= 1 << serial % _BLOCK
        return cls(blocks)

    def __and__(self, other: "Serials") -> "Serials":
        return Serials({block: bits & other.blocks.get(block, 0) for block, bits in self.blocks.items()})

    def __or__(self, other: "Serials") -> "Serials":
        return Serials(other.blocks | {block: bits | other.blocks.get(block, 0) for block, bits in self.blocks.items()})

    def __len__(self) -> int:
        return sum(bits.bit_count() for bits in self.blocks.values())

    def __contains__(self, serial: int) -> bool:
        return bool(self.blocks.get(serial // _BLOCK, 0) & 1 << serial % _BLOCK)

    def between(self, lowest: int, highest: int) -> "Serials":
        def below(serial: int, block: int) -> int:
            return (1 << min(max(serial - block * _BLOCK, 0), _BLOCK)) - 1

        return Serials({at: bits & below(highest + 1, at) & ~below(lowest, at) for at, bits in self.blocks.items()})

    def descending(self) -> Iterator[int]:
        for block, bits in sorted(self.blocks.items(), reverse=True):
            while bits:
                top = bits.bit_length() - 1
                yield block * _BLOCK + top
                bits ^= 1 << top


def having(transaction: Transaction, wanted: Sequence[Sequence[str]]) -> Serials:
    """The jobs that have a term from each of these groups."""
    groups = [[number_of(term) for term in group] for group in wanted]
    stored = defaultdict(list)
    for term, block, data in transaction.execute(_OF_TERMS.params(terms=[term for group in groups for term in group])):
        stored[term].append((block, data))
    found = None
    for group in groups:
        blocks: dict[int, int] = defaultdict(int)
        for block, data in (row for term in group for row in stored[term]):
            if found is None or found.blocks.get(block):
                blocks[block] |= _unpack(data)
        found = Serials(blocks) if found is None else found & Serials(blocks)
    return found or Serials({})


class Changes:
    """Bits to set and to clear. Only one transaction at a time may store any."""

    def __init__(self) -> None:
        self._set: _Places = defaultdict(lambda: defaultdict(list))
        self._cleared: _Places = defaultdict(lambda: defaultdict(list))

    def add(self, serial: int, terms: Iterable[str]) -> None:
        _mark(self._set, serial, terms)

    def remove(self, serial: int, terms: Iterable[str]) -> None:
        _mark(self._cleared, serial, terms)

    def store(self, transaction: Transaction) -> None:
        for block in self._set.keys() | self._cleared.keys():
            terms = list(self._set[block].keys() | self._cleared[block].keys())
            for start in range(0, len(terms), _TERMS_AT_ONCE):
                self._store(transaction, block, terms[start : start + _TERMS_AT_ONCE])

    def _store(self, transaction: Transaction, block: int, terms: list[str]) -> None:
        numbers = {term: number_of(term) for term in terms}
        query = _OF_TERMS.where(bitmaps.c.block == block).params(terms=list(numbers.values()))
        before = {row.term: _unpack(row.bits) for row in transaction.execute(query)}
        after = {
            number: before.get(number, 0) & ~_bits(self._cleared[block][term]) | _bits(self._set[block][term])
            for term, number in numbers.items()
        }
        if rows := [{"term": term, "block": block, "bits": _pack(bits)} for term, bits in after.items() if bits]:
            adding = transaction.upsert(bitmaps)
            replaced = {"bits": adding.excluded.bits}
            transaction.execute(adding.on_conflict_do_update(index_elements=["term", "block"], set_=replaced), rows)
        if emptied := [term for term, bits in after.items() if not bits]:
            transaction.execute(delete(bitmaps).where(bitmaps.c.term.in_(emptied), bitmaps.c.block == block))


def _mark(places: _Places, serial: int, terms: Iterable[str]) -> None:
    by_term, place = places[serial // _BLOCK], serial % _BLOCK
    for term in terms:
        by_term[term].append(place)


def _bits(places: list[int]) -> int:
    lowest = min(places, default=0)  # small numbers add faster
    return sum(1 << place - lowest for place in set(places)) << lowest


def _pack(bits: int) -> bytes:
    return zlib.compress(bits.to_bytes((bits.bit_length() + 7) // 8), 1)


def _unpack(data: bytes) -> int:
    return int.from_bytes(zlib.decompress(data))

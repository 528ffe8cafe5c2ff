"""Count the words that `words.split` packs into integers. Sorting them is faster than DuckDB."""

from collections.abc import Iterator, Sequence

import numpy
import pyarrow

from companion.arrays import array, strings
from companion.tokenizer.words import EIGHT_SPACES, KEY

Counted = tuple[numpy.ndarray, numpy.ndarray]  # words as rows of two integers, and their counts

_ROWS_TO_SUM = 2_000_000  # partial counts that may pile up before they are summed
_TOO_MANY_TO_SUM = 2_500_000  # summing takes about 90 bytes a row
_FULL = 1_500_000  # with more rows left than this, summing again would gain little
_ROWS_PER_BATCH = 2**17  # DuckDB gives each batch to one thread.
_GOLDEN_RATIO = numpy.uint64(0x9E3779B97F4A7C15)  # the multiplier of Fibonacci hashing


class Tally:
    """Partial counts, which stay in memory until there are too many distinct words."""

    def __init__(self) -> None:
        self._parts: list[Counted] = []

    def add_short(self, keys: numpy.ndarray) -> None:
        keys.sort()  # numpy.unique would sort a copy
        starts = _run_starts([keys])
        distinct = numpy.zeros((len(starts), 2), KEY)
        distinct[:, 0] = keys.take(starts)
        self._parts.append((distinct, numpy.diff(starts, append=len(keys))))

    def add_medium(self, keys: numpy.ndarray) -> None:
        keys = keys.take(_gathering_order(keys), axis=0)
        starts = _run_starts([*keys.T])
        self._parts.append((keys.take(starts, axis=0), numpy.diff(starts, append=len(keys))))

    def make_room(self) -> bool:
        """Sum the partial counts if they have piled up, and say whether more can be added."""
        if self._rows() < _ROWS_TO_SUM:
            return True
        if self._rows() < _TOO_MANY_TO_SUM:
            self._add_up()
        return self._rows() < _FULL

    def take_all(self) -> Iterator[pyarrow.Table]:
        """Tables of words, padded with spaces, and their counts. A word may have several rows."""
        while self._parts:
            keys, counts = self._parts.pop()
            keys ^= EIGHT_SPACES
            words = strings(numpy.arange(len(keys) + 1) * 16, keys.ravel())
            counted = array(pyarrow.int64(), len(keys), counts)
            table = pyarrow.Table.from_arrays([words, counted], ["word", "count"])
            yield pyarrow.Table.from_batches(table.to_batches(_ROWS_PER_BATCH), table.schema)

    def _rows(self) -> int:
        return sum(len(counts) for _, counts in self._parts)

    def _add_up(self) -> None:
        keys, counts = map(numpy.concatenate, zip(*self._parts, strict=True))
        self._parts.clear()
        order = _gathering_order(keys)
        keys, counts = keys.take(order, axis=0), counts.take(order)
        starts = _run_starts([*keys.T])
        self._parts.append((keys.take(starts, axis=0), numpy.add.reduceat(counts, starts)))


def _gathering_order(keys: numpy.ndarray) -> numpy.ndarray:
    """An order that brings equal rows together, unless another row has the same hash.

    Such a collision only leaves a word's count in several parts, which DuckDB adds up later. Each
    row's index rides in the low bits of its hash, because `sort` is far faster than `argsort`.
    """
    index_mask = numpy.uint64(2 ** len(keys).bit_length() - 1)
    hashes = keys[:, 0] * _GOLDEN_RATIO
    hashes.byteswap(inplace=True)  # The high bits are well mixed, and a product spreads low ones.
    hashes += keys[:, 1]
    hashes *= _GOLDEN_RATIO
    hashes &= ~index_mask
    hashes |= numpy.arange(len(keys), dtype=KEY)
    hashes.sort()
    hashes &= index_mask
    return hashes.view(numpy.int64)


def _run_starts(columns: Sequence[numpy.ndarray]) -> numpy.ndarray:
    """The places where a row differs from the one before it."""
    is_start = numpy.zeros(len(columns[0]), bool)
    is_start[:1] = True
    for column in columns:
        is_start[1:] |= column[1:] != column[:-1]
    return numpy.flatnonzero(is_start)

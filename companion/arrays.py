"""Arrow arrays over memory that we already have. `pyarrow.array` would copy, and import pandas."""

import numpy
import pyarrow
from numpy.typing import ArrayLike

Memory = bytes | numpy.ndarray


def array(kind: pyarrow.DataType, length: int, *buffers: Memory) -> pyarrow.Array:
    return pyarrow.Array.from_buffers(kind, length, [None, *map(pyarrow.py_buffer, buffers)])


def strings(offsets: ArrayLike, data: Memory) -> pyarrow.Array:
    """The strings that lie between each two of `offsets`. They are not validated."""
    bounds = numpy.asarray(offsets, numpy.int32)
    return array(pyarrow.string(), len(bounds) - 1, bounds, data)

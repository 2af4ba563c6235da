"""Arrow arrays to and from Python and numpy.

These go through buffers because `pyarrow.array` and `to_numpy` import pandas, which would be a
fifth of the time of a cached run.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def _validity(present: NDArray[np.bool_] | None) -> Any:
    return None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))


def _strings(kind: Any, data: bytes, lengths: NDArray[np.int64], present: Any = None) -> Any:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    buffers = [_validity(present), pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind, len(lengths), buffers)


def _lengths(items: Sequence[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(len, items), np.int64, len(items))


def texts(values: Sequence[str | None]) -> Any:
    """A large_string array."""
    present = None
    filled = values
    if None in values:
        present = np.array([value is not None for value in values])
        filled = [value or "" for value in values]
    whole: Sequence[str] = filled  # type: ignore[assignment]
    joined = "".join(whole)
    lengths = _lengths(whole if joined.isascii() else [value.encode() for value in whole])
    return _strings(pa.large_string(), joined.encode(), lengths, present)


def binary(values: Sequence[bytes]) -> Any:
    """A large_binary array."""
    return _strings(pa.large_binary(), b"".join(values), _lengths(values))


def numbers(values: NDArray[Any], present: NDArray[np.bool_] | None = None) -> Any:
    """An array of the same type as `values`. NaN, or False in `present`, makes a null."""
    if present is None and values.dtype.kind == "f":
        present = ~np.isnan(values)
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    buffers = [_validity(present), pa.py_buffer(np.ascontiguousarray(data))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(column: Any) -> NDArray[Any]:
    """A numeric array or chunked array as numpy. With nulls it is float, and they are NaN."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if not array.null_count and len(array):
        return np.from_dlpack(array)
    if array.null_count == len(array):
        return np.full(len(array), np.nan)
    validity, data = array.cast(pa.float64()).buffers()
    window = slice(array.offset, array.offset + len(array))
    present = np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")[window]
    return np.where(present, np.frombuffer(data, np.float64, window.stop)[window], np.nan)

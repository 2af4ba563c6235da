"""DataFrames, where users meet data. pandas is imported only when one is asked for."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from evalpipe.core.errors import UsageError
from evalpipe.core.table import Batch, rows_per_batch

if TYPE_CHECKING:
    import pandas as pd


def to_frame(columns: Mapping[str, Any]) -> "pd.DataFrame":
    """A DataFrame of these columns, in which whole numbers stay whole beside gaps."""
    import pandas as pd

    def series(cells: Any) -> Any:
        types = set(map(type, cells)) if isinstance(cells, list) else set()
        return pd.Series(cells, dtype=object) if int in types and len(types) > 1 else cells

    return pd.DataFrame({name: series(cells) for name, cells in columns.items()})


def frame_batches(frame: "pd.DataFrame") -> Iterator[Batch]:
    """A DataFrame's rows, with None for every kind of missing value."""
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise UsageError(f'The DataFrame has the column "{twice}" twice.')
    for name, column in frame.select_dtypes("float").items():
        # One gap makes floats of a column of whole numbers, and "1972.0" is not the text "1972".
        if column.hasnans and (column.dropna() % 1 == 0).all() and column.abs().max() < 2**53:
            frame = frame.copy(deep=False)
            frame[name] = column.astype("Int64")
    start = 0
    count = 64
    while start < len(frame):
        part = frame.iloc[start : start + count]
        batch = {
            str(name): part[name].astype(object).where(part[name].notna(), None).tolist()
            for name in part.columns
        }
        yield batch
        sample = str([cells[:16] for cells in batch.values()])
        start += count
        count = rows_per_batch(16, len(sample))

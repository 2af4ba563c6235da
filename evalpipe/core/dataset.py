"""A loaded and checked dataset."""

from dataclasses import dataclass, field
from typing import Any

from evalpipe.core.table import Table


@dataclass(frozen=True)
class Dataset:
    """A dataset: rows under the user's own column names.

    `id_column` holds a distinct value for each row; without one, a row's id is its number from 1.
    `source` says where the rows came from, and is stored with the run.
    An earlier run's rows and recorded trials come as samples: with `row_id` and `trial`, and each
    row there `trials` times.
    """

    table: Table
    id_column: str | None = None
    source: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    trials: int = 1
    seed: int = 0
    has_samples: bool = False
    advice: str = ""
    """What to try if a column is missing, since the file may have been read wrongly."""
    nested: str | None = None
    """The path from a row to the questions inside it, if it has none of its own."""

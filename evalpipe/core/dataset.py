"""A loaded and checked dataset."""

from dataclasses import dataclass, field
from typing import Any

from evalpipe.core.table import Table


@dataclass(frozen=True)
class Dataset:
    """A dataset: rows under the user's own column names.

    `id_column` holds a distinct value for each row; without one, a row's id is its number from 1.
    `source` says where the rows came from, and is stored with the run.
    The rows of an earlier run come with `row_id` and `trial`, and each is there `trials` times.
    """

    table: Table
    id_column: str | None = None
    source: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    trials: int = 1
    seed: int = 0

    @property
    def is_run(self) -> bool:
        return "run" in self.source

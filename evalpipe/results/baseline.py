"""A baseline: one run's row scores, in a small file to commit. It holds no text of any row."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evalpipe.core.errors import UsageError
from evalpipe.core.files import published
from evalpipe.core.values import dumps, loads
from evalpipe.results.metric import OK, SKIPPED, Definition, Metric
from evalpipe.results.pairing import Pairs

FORMAT = 1


@dataclass(frozen=True)
class Baseline:
    """The row scores that later runs are compared with.

    `by_id` says whether the keys are the rows' ids or hashes of their content.
    """

    keys: Sequence[str]
    by_id: bool
    metrics: Mapping[str, Metric]
    inputs: Sequence[str | None] | None = None
    """With ids, a hash of each row's input. In the file it follows the row's scores."""

    def pair_with(self, keys: Sequence[str], inputs: Sequence[str | None] | None) -> Pairs:
        return Pairs.of(self.keys, keys).of_the_same_input(self.inputs, inputs)

    def write(self, path: Path) -> None:
        """One row a line, in the order of their keys, so that a diff shows which rows changed."""
        if _is_something_else(path):
            raise UsageError(f"{path} is there already and is no baseline. Choose another name.")
        described = [
            f"    {_json(name)}: {_json(_described(metric))}"
            for name, metric in self.metrics.items()
        ]
        columns = [_cells(metric) for metric in self.metrics.values()]
        if self.inputs:
            columns.append(list(self.inputs))
        lines = sorted(
            f"    {_json(key)}: {_json(cells)}"
            for key, *cells in zip(self.keys, *columns, strict=True)
        )
        parts = [
            f'{{\n  "format": {FORMAT},\n  "by_id": {_json(self.by_id)},\n  "metrics": {{',
            ",\n".join(described),
            '  },\n  "rows": {',
            ",\n".join(lines),
            "  }\n}\n",
        ]
        with published(path) as draft:
            draft.write_text("\n".join(parts), encoding="utf-8", newline="\n")

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        try:
            stored = loads(path.read_text(encoding="utf-8-sig"))
            if stored["format"] > FORMAT:
                raise UsageError(f"{path} was written by a newer evalpipe. Upgrade to read it.")
            rows = list(stored["rows"].values())
            metrics = {
                name: _metric(name, described, [row[number] for row in rows])
                for number, (name, described) in enumerate(stored["metrics"].items())
            }
            inputs = [row[len(metrics)] if len(row) > len(metrics) else None for row in rows]
            return cls(
                list(stored["rows"]), stored["by_id"], metrics, inputs if any(inputs) else None
            )
        except UsageError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{path} can't be read as a baseline ({error}). "
                "`evalpipe baseline RUN FILE` writes one."
            ) from None


def _is_something_else(path: Path) -> bool:
    """Whether there is a folder at the path, or a file that is neither empty nor a baseline."""
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        start = file.read(200)
    return bool(start) and b'"by_id"' not in start


def _json(value: Any) -> str:
    return dumps(value).decode()


def _described(metric: Metric) -> dict[str, Any]:
    facts = dataclasses.asdict(metric.definition) | {"value": metric.value}
    return {name: fact for name, fact in facts.items() if fact not in (None, ())}


def _cells(metric: Metric) -> list[Any]:
    cells = metric.values if metric.statistics is None else metric.statistics
    return [cell if has else None for cell, has in zip(cells.tolist(), metric.scored, strict=True)]


def _metric(name: str, described: dict[str, Any], cells: list[Any]) -> Metric:
    """A cell is a row's score or, for a built-in of the whole dataset, its statistics."""
    value = described.pop("value", None)
    definition = Definition(**described)
    is_one_value = value is not None and not definition.corpus
    is_scored = np.array([is_one_value or cell is not None for cell in cells])
    statistics = None
    if definition.corpus and is_scored.any():
        blank = [0] * len(cells[is_scored.argmax()])
        statistics = np.array([cell or blank for cell in cells])
        values = np.full(len(cells), np.nan)
    else:
        values = np.array(cells, np.float64)
    status = np.where(is_scored, OK, SKIPPED).astype(np.int8)[:, None]
    return Metric(
        name, definition, values[:, None], status, values, statistics=statistics, value=value
    )

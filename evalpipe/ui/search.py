"""Finds a text in all of a run's rows, without holding them in memory."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evalpipe.core import arrow
from evalpipe.core.values import dumps
from evalpipe.report.rows.ranking import Mask
from evalpipe.results.run import Run

_MOST_THREADS = 4
_IN_A_VALUE = r'(?:[^"\\]|\\.)*(?:"[^:]|"?$)'
"""What follows a text in JSON that is not part of a field's name."""


def rows_with(run: Run, text: str) -> Mask:
    """The rows that have it, in any case, in a value, an error, a label or an explanation."""
    own = ["row_id", *run.summary["columns"], "output", "target_error", "target_messages"]
    in_rows = _lines_with(run, "rows", own, text)
    in_scores = _lines_with(run, "scores", ["label", "explanation", "error"], text)
    samples = np.concatenate([in_rows, in_scores]).reshape(-1, run.summary["rows"], run.n_trials)
    return np.asarray(samples.any(axis=(0, 2)))


def _lines_with(run: Run, table: str, columns: Sequence[str], text: str) -> Mask:
    count = min(_MOST_THREADS, pa.cpu_count())
    shares = np.array_split(np.arange(run.reader(table).file.num_row_groups), count)
    with ThreadPoolExecutor(count) as threads:
        parts = threads.map(partial(_groups_with, run, table, columns, text), shares)
        return np.concatenate([np.zeros(0, bool), *(each for part in parts for each in part)])


def _groups_with(
    run: Run, table: str, columns: Sequence[str], text: str, groups: Sequence[int]
) -> list[Mask]:
    """For each of these row groups, the lines that have the text."""
    reader = run.reader(table)
    names = [name for name in dict.fromkeys(columns) if name in reader.columns]
    plain = _literal(text)
    in_json = _literal(dumps(text).decode()[1:-1]) + _IN_A_VALUE
    found = []
    for number in groups:
        group = reader.file.read_row_group(int(number), names, use_threads=False)
        has_it = np.zeros(len(group), bool)
        for name, cells in zip(names, group.columns, strict=True):
            if cells.null_count < len(cells):
                pattern = in_json if name in reader.facts.get("json", ()) else plain
                matches = pc.match_substring_regex(
                    cells.cast(pa.large_string()), pattern, ignore_case=True
                )
                has_it |= arrow.to_numpy(matches.cast(pa.int8())) == 1
        found.append(has_it)
    return found


def _literal(text: str) -> str:
    return re.sub(r"[\\.^$|?*+()\[\]{}]", r"\\\g<0>", text)

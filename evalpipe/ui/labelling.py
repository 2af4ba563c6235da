"""What the app's pages ask of labels: the queue, saving and undoing, and agreement so far."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from evalpipe.core.errors import UsageError
from evalpipe.report import diagnosis
from evalpipe.report.rows.details import sides_of
from evalpipe.results import calibration
from evalpipe.results.labels import pairs, sources, words
from evalpipe.results.labels.sampling import random_order
from evalpipe.results.labels.store import Label, LabelSet, current_user, set_names
from evalpipe.results.run import Run
from evalpipe.ui.runs import Runs

_MOST_CHOICES = 9
_SHOWN_FIRST = ("goal",)


class _NewLabel(msgspec.Struct):
    """What a page sends to save a label. `position` is given if the row came from the queue.

    With an empty `label`, it saves the note alone.
    """

    id: str
    set: str
    who: str
    row: int
    trial: int
    label: str
    note: str | None = None
    position: int | None = None


class _Undo(msgspec.Struct):
    """What a page sends to take a label back."""

    set: str
    label_id: str


class Labelling:
    """The label sets of one server. Each public method is given a request's query or its JSON."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self._sets: dict[str, LabelSet] = {}
        self._order = lru_cache(2)(random_order)
        self._reading = threading.Lock()

    def settings(self, runs: Sequence[Run]) -> dict[str, Any]:
        """The sets that there are, and for each metric the labels to offer. Judges come first."""
        choices: dict[str, list[str]] = {}
        for run in runs:
            kinds = {name: own["kind"] for name, own in run.summary["definitions"].items()}
            main = diagnosis.main_metric(run)
            for name in sorted(run.metrics, key=lambda name: (kinds[name] != "llm", name != main)):
                if not run.metric(name).is_dataset_level:
                    own = words.choices_of(run, name)
                    offered = own if 1 < len(own) <= _MOST_CHOICES else ["yes", "no"]
                    choices.setdefault(name, offered)
        sets = set_names(self.runs.outputs)
        return {"sets": sets, "who": current_user(), "choices": list(choices.items())}

    def next_in_queue(self, query: Any) -> dict[str, Any]:
        """The first row from `position` on that has no label, without what the metrics said."""
        run = self.runs.run(query["id"])
        found = self._labelled(run, query["set"])
        order = self._order(run)
        is_done = np.isin(order, list(found.votes))
        start = max(0, int(query.get("position", 0)))
        progress = {"labelled": int(is_done.sum()), "total": len(order)}
        waiting = np.flatnonzero(~is_done[start:]) + start if "again" not in query else [start]
        if not len(waiting):
            return progress
        row, trial = divmod(int(order[waiting[0]]), run.n_trials)
        (side,) = sides_of(run, np.array([row]))
        usual = {*run.summary["fields"].values(), *_SHOWN_FIRST}
        entries = self._entries(run, query["set"], row, trial)
        who = query.get("who") or current_user()
        return progress | {
            "note": next((entry.note for entry in entries if entry.who == who), ""),
            "position": int(waiting[0]),
            "row": row,
            "trial": trial,
            "id": side["id"],
            "fields": [pair for pair in side["fields"] if pair[0] in usual],
            "others": [pair for pair in side["fields"] if pair[0] not in usual],
            "result": side["trials"][trial] | {"results": []},
        }

    def agreement(self, query: Any) -> dict[str, Any]:
        run = self.runs.run(query["id"])
        name = query["set"]
        found = self._labelled(run, name)
        try:
            vocabulary = words.Vocabulary(run, query["metric"])
            people = sources.of_labelled(run, name, found, vocabulary, self.runs.outputs)
            return calibration.measure(run, query["metric"], people)
        except UsageError as error:
            return {"n": 0, "notes": [str(error)] if found.votes or found.unmatched else []}

    def of_sample(self, query: Any) -> list[Label]:
        """Each person's label and note of one trial of one row."""
        run = self.runs.run(query["id"])
        return self._entries(run, query["set"], int(query["row"]), int(query["trial"]))

    def add(self, body: Any) -> Label:
        """It is on disk when this returns."""
        given = msgspec.convert(body, _NewLabel)
        if not given.label.strip() and given.note is None:
            raise UsageError("The label is empty.")
        run = self.runs.run(given.id)
        label = self._label(run, given.row, given.trial, given.label.strip())
        label.note = (given.note or "").strip()
        label.position = given.position
        self._set(given.set).add([label], given.who.strip())
        return label

    def undo(self, body: Any) -> dict[str, Any]:
        given = msgspec.convert(body, _Undo)
        self._set(given.set).undo(given.label_id)
        return {"undone": given.label_id}

    def _entries(self, run: Run, name: str, row: int, trial: int) -> list[Label]:
        blank = self._label(run, row, trial, "")
        with self._reading:
            entries = [each for each in self._set(name).entries() if each.pair == blank.pair]
        return pairs.for_row(entries, blank.row_id)

    def _label(self, run: Run, row: int, trial: int, text: str) -> Label:
        if not (0 <= row < run.summary["rows"] and 0 <= trial < run.n_trials):
            raise UsageError(f"The run has no row {row} with a trial {trial}.")
        return pairs.new_labels(run, [row * run.n_trials + trial], [text])[0]

    def _set(self, name: str) -> LabelSet:
        found = self._sets.setdefault(name, LabelSet(name, self.runs.outputs))
        if not self.runs.holds(found.folder):
            raise UsageError(f'The labels "{name}" are outside the outputs folder.')
        return found

    def _labelled(self, run: Run, name: str) -> pairs.Labelled:
        with self._reading:
            return pairs.labelled_in(run, self._set(name).by_pair())

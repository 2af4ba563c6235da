"""Scores that were measured or given elsewhere, and only need aggregating."""

import math
from functools import partial
from typing import Any

from evalpipe.core.errors import RowError
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import Field
from evalpipe.core.score import Kind, Score
from evalpipe.core.values import as_text, preview
from evalpipe.evaluators.registry import Family, code_metric

family = Family("measured")

_WORDS = {"true": 1.0, "false": 0.0, "": None, "nan": None}


def _recorded(score: Any = None, label: Any = None, explanation: Any = None) -> Score:
    text = as_text(score).strip()
    try:
        number = _WORDS[text.lower()] if text.lower() in _WORDS else float(text)
    except ValueError:
        raise RowError(f'"score" is no number: {preview(text)}. Map a label to `label`.') from None
    return Score(number, as_text(label).strip() or None, as_text(explanation) or None)


def _given(value: float, frame: Any) -> float:
    return value


@family.factory
def recorded(*, value: float | None = None, kind: Kind = "code") -> Evaluator:
    """A `score` or `label` that is already in the data, such as a person's. A blank is skipped.

    With `value`, it records that one number for the whole dataset.
    """
    if value is not None:
        return Evaluator(partial(_given, value), "", (), "dataset", kind, scores=(), cheap=True)
    return code_metric(_recorded, {}, bounds=None, kind=kind)


def _of_target(name: str, why: str = "") -> Evaluator:
    def measure(**values: float | None) -> float | Score:
        found = values[name]
        return Score(explanation=f"the target's {name} is unknown{why}") if found is None else found

    field = Field(name, float | None, alias=f"target_{name}")
    options: dict[str, Any] = {"bounds": (0.0, math.inf), "scores": (), "cheap": True}
    return Evaluator(measure, name, (field,), direction="minimize", **options)


@family.factory
def latency() -> Evaluator:
    """Seconds that the target took, without time in evalpipe's own queues and pauses."""
    return _of_target("latency")


@family.factory
def first_token() -> Evaluator:
    """Seconds until the first text of a streamed reply; in a conversation, the mean over turns.

    A row is skipped if the target does not stream, or if its model's reply was replayed.
    """
    why = ": it did not stream, or a reply was replayed. A gate on it has the requests sent afresh"
    return _of_target("first_token", why)


@family.factory
def cost() -> Evaluator:
    """Dollars that the target's model calls cost. A row whose price is unknown is skipped."""
    return _of_target("cost")


@family.factory
def tokens() -> Evaluator:
    """Input and output tokens of the target's model calls."""
    return _of_target("tokens")

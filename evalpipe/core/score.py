"""Scores, and the one place where what an evaluator returns becomes them."""

import math
import numbers
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from evalpipe.core.errors import RowError, Stop
from evalpipe.core.secrets import scrub
from evalpipe.core.values import preview

Direction = Literal["maximize", "minimize"]
Kind = Literal["code", "llm", "human"]

TARGET_FAILED = "the target failed: "
NOT_RUN = "not run: "
"""Openings of errors whose cause lies elsewhere, and is reported there."""

_PACKAGE = str(Path(__file__).parent.parent)


@dataclass(frozen=True)
class Score:
    """One judgement: a number, a label or both. An evaluator fills in what is left out."""

    score: float | None = None
    label: str | None = None
    explanation: str | None = None
    name: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    kind: Kind | None = None
    direction: Direction | None = None


class RawScore(TypedDict, total=False):
    """A score as it is stored. With no score, label or error, the row was skipped.

    `name` tells several scores apart. A skip or an error without one holds for all of them.
    """

    name: str
    score: float
    label: str
    explanation: str
    metadata: dict[str, Any]
    direction: Direction
    error: str
    traceback: str


RawScores = float | list[RawScore]
"""All that one evaluator said of one row. The commonest case, a lone number, stays bare."""


def listed(raw_scores: RawScores) -> list[RawScore]:
    """Marks in their long form."""
    return raw_scores if isinstance(raw_scores, list) else [{"score": raw_scores}]


def error_in(raw_scores: RawScores) -> str | None:
    """The first error among the raw scores, if there is one."""
    return next((raw["error"] for raw in listed(raw_scores) if "error" in raw), None)


def failure(error: BaseException) -> RawScore:
    """An exception as data, which unlike some exceptions can cross processes and be stored."""
    if isinstance(error, RowError) and error.evidence:
        return {"error": scrub(str(error)), "explanation": scrub(error.evidence)}
    if isinstance(error, RowError | Stop):
        return {"error": NOT_RUN * isinstance(error, Stop) + scrub(str(error))}
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    if re.search(r"\b(same|main|different|another) thread\b", message):
        message += " (execution.n_jobs: 1 runs a function on the thread that imported it)"
    lines = traceback.format_exception(type(error), error, frames)
    return {"error": scrub(message), "traceback": scrub("".join(lines))}


def to_raw_scores(returned: Any) -> RawScores:
    """Read an evaluator's return value. What is no score becomes an error, never a guess."""
    if type(returned) in (bool, int) or (type(returned) is float and math.isfinite(returned)):
        return float(returned)
    if hasattr(returned, "model_dump"):
        returned = returned.model_dump()
    if isinstance(returned, Mapping) and not _spells_score(returned):
        return [_raw_score(item) | {"name": str(name)} for name, item in returned.items()] or [{}]
    if isinstance(returned, list) and len(returned) != 1:
        named = [_named(item, str(number)) for number, item in enumerate(returned, 1)]
        if len({raw["name"] for raw in named}) < len(named):
            return [{"error": "returned several scores with the same name"}]
        return named or [{}]
    raw = _named(returned[0], "") if isinstance(returned, list) else _raw_score(returned)
    return raw["score"] if raw.keys() == {"score"} else [raw]


def _spells_score(mapping: Mapping[Any, Any]) -> bool:
    keys = mapping.keys()
    return bool(keys & {"score", "label"}) and keys <= Score.__dataclass_fields__.keys()


def _named(item: Any, default: str) -> RawScore:
    name = item.get("name") if isinstance(item, Mapping) else getattr(item, "name", None)
    name = name if isinstance(name, str) and not isinstance(item, Enum) else default
    return _raw_score(item) | {"name": name} if name else _raw_score(item)


def _raw_score(item: Any) -> RawScore:
    if isinstance(item, BaseException):
        return failure(item)
    if isinstance(item, Mapping) and _spells_score(item):
        item = Score(**item)
    elif isinstance(item, tuple) and len(item) in (2, 3):
        item = Score(*item)
    elif isinstance(item, str | Enum):
        item = Score(label=str(item.value if isinstance(item, Enum) else item))
    elif not isinstance(item, Score):
        item = Score(item)
    raw: RawScore = {}
    if (score := item.score) is not None:
        score = score.item() if getattr(score, "shape", None) == () else score
        if not isinstance(score, numbers.Real | Decimal) or not math.isfinite(score):
            return {"error": f"returned {preview(repr(score))} where a finite number should be"}
        raw["score"] = float(score)
    if item.label is not None:
        if not isinstance(item.label, str | bool | Enum) and item.score is not None:
            return {"error": f"returned the label {item.label!r}. For several scores, use a dict"}
        raw["label"] = str(item.label.value if isinstance(item.label, Enum) else item.label)
    if item.explanation is not None:
        raw["explanation"] = str(item.explanation)
    if item.metadata:
        raw["metadata"] = item.metadata
    if item.direction:
        if item.direction not in get_args(Direction):
            return {"error": f"returned the direction {item.direction!r}: use maximize or minimize"}
        raw["direction"] = item.direction
    return raw


def metric_name(evaluator: str, raw: RawScore) -> str:
    """The metric that a raw score counts toward: `<evaluator>`, or `<evaluator>_<score>`."""
    name = raw.get("name")
    return f"{evaluator}_{name}" if name and name != evaluator else evaluator

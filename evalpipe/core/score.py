"""Scores, and the one place where what an evaluator returns becomes them."""

import math
import numbers
import re
import traceback
from collections.abc import Collection, Mapping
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
USER_FAILED = "the simulated user failed "
NOT_RUN = "not run: "
"""How stored errors open, for a reader, if their cause lies elsewhere."""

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
    origin: Literal["upstream", "stop"]
    """Where an error's cause lies if not in this evaluator: in an earlier stage, or in a stop."""


RawScores = float | list[RawScore]
"""All that one evaluator said of one row. The commonest case, a lone number, stays bare."""

_UNNAMED: RawScore = {"error": "returned one score here, and named scores for other rows"}


def listed(raw_scores: RawScores) -> list[RawScore]:
    """Raw scores in their long form."""
    return raw_scores if isinstance(raw_scores, list) else [{"score": raw_scores}]


def error_in(raw_scores: RawScores) -> str | None:
    """The first error among the raw scores, if there is one."""
    for raw in listed(raw_scores):
        if "error" in raw:
            return raw["error"]
    return None


def is_verdict(raw: RawScore) -> bool:
    return "score" in raw or "label" in raw


def score_for(raw_scores: RawScores, part: str, evaluator: str) -> RawScore:
    """What was said of one of an evaluator's scores, or else of all of them."""
    general: RawScore = {}
    for raw in listed(raw_scores):
        name = raw.get("name", "")
        if name == part or (name == evaluator and not part):
            return raw
        if not name:
            general = _UNNAMED if is_verdict(raw) else raw
    return general


def not_run(reason: str) -> RawScore:
    return {"error": NOT_RUN + reason, "origin": "stop"}


def of_failed_target(target_error: str) -> RawScore:
    """An evaluator's error for a sample with no output. The column `target_error` is only text."""
    if target_error.startswith(NOT_RUN):
        return {"error": target_error, "origin": "stop"}
    opening = "" if target_error.startswith(USER_FAILED) else TARGET_FAILED
    return {"error": opening + target_error, "origin": "upstream"}


def upstream_score(raw_scores: RawScores, metric: str, evaluator: str) -> RawScore:
    """What an evaluator said of a metric that another reads. If it named others, an error."""
    raw = score_for(raw_scores, metric[len(evaluator) + 1 :], evaluator)
    if raw and raw is not _UNNAMED:
        return raw
    given = [metric_name(evaluator, each) for each in listed(raw_scores) if is_verdict(each)]
    return {"error": f"there is no such metric, only {', '.join(given)}"} if given else {}


def of_failed_upstream(metric: str, raw: RawScore, parts: Collection[str]) -> RawScore | None:
    """The error or the skip that an evaluator takes over from a metric whose `parts` it reads."""
    if "origin" in raw:
        return {"error": raw["error"], "origin": raw["origin"]}
    if "error" in raw:
        return {"error": f"{metric} failed: {raw['error']}", "origin": "upstream"}
    if not is_verdict(raw):
        return {"explanation": f"{metric} has no score for this row"}
    for part, other in (("score", "label"), ("label", "score")):
        if part in parts and raw.get(part) is None:
            return {"error": f"{metric} gave a {other} and no {part}", "origin": "upstream"}
    return None


def failure(error: BaseException) -> RawScore:
    """An exception as data, which unlike some exceptions can cross processes and be stored."""
    if isinstance(error, RowError) and error.evidence:
        return {"error": scrub(str(error)), "explanation": scrub(error.evidence)}
    if isinstance(error, Stop):
        return not_run(scrub(str(error)))
    if isinstance(error, RowError):
        return {"error": scrub(str(error))}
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


def column_scores(returned: Any, count: int) -> list[RawScores]:
    """Each sample's scores, from a list, an array, a Series, or columns of several scores."""
    if hasattr(returned, "iloc"):
        labels = returned.index.get_level_values(-1)
        if labels.inferred_type == "integer" and sorted(labels) == list(range(count)):
            returned = returned.iloc[labels.argsort()]  # the frame's own rows, in another order
    if hasattr(returned, "columns"):
        returned = returned.to_dict("records")
    elif isinstance(returned, Mapping):
        rows = zip(*returned.values(), strict=True)
        returned = [dict(zip(returned, row, strict=True)) for row in rows]
    elif hasattr(returned, "tolist"):
        returned = returned.tolist()
    if isinstance(returned, str) or not hasattr(returned, "__iter__"):
        raise RowError("returned one value, where its scope asks for a score for each row")
    if len(raw_scores := list(map(to_raw_scores, returned))) != count:
        raise RowError(f"returned {len(raw_scores)} scores for {count} rows")
    return raw_scores


def _spells_score(mapping: Mapping[Any, Any]) -> bool:
    keys = mapping.keys()
    return bool(keys & {"score", "label"}) and keys <= Score.__dataclass_fields__.keys()


def _named(item: Any, default: str) -> RawScore:
    name = item.get("name") if isinstance(item, Mapping) else getattr(item, "name", None)
    name = name if isinstance(name, str) and not isinstance(item, Enum) else default
    return _raw_score(item) | {"name": name} if name else _raw_score(item)


def _as_score(item: Any) -> Score:
    if isinstance(item, Score):
        return item
    if isinstance(item, Mapping) and _spells_score(item):
        return Score(**item)
    if isinstance(item, tuple) and len(item) in (2, 3):
        return Score(*item)
    if isinstance(item, str | Enum):
        return Score(label=str(item.value if isinstance(item, Enum) else item))
    return Score(item)


def _raw_score(returned: Any) -> RawScore:
    if isinstance(returned, BaseException):
        return failure(returned)
    item = _as_score(returned)
    raw: RawScore = {}
    score: Any = item.score
    if score is not None:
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

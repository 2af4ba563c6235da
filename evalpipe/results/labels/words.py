"""What people's labels mean: yes and no, numbers, and the labels of a run's judges."""

import math
from collections.abc import Iterable, Mapping, Sequence

from evalpipe.core.errors import UsageError
from evalpipe.results.run import Run

_YES_NO = {"true": 1.0, "yes": 1.0, "pass": 1.0, "false": 0.0, "no": 0.0, "fail": 0.0}


def number_of(text: str) -> float:
    """NaN for a word that is no number, and no yes or no."""
    try:
        number = _YES_NO[text.casefold()] if text.casefold() in _YES_NO else float(text)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def choices_of(run: Run, metric: str) -> list[str]:
    """The labels that a metric can give, as far as they are known."""
    declared = run.summary.get("choices", {}).get(metric, {})
    return list(dict.fromkeys([*declared, *sorted(run.metrics[metric].get("labels", {}))]))


def read_mapping(pairs: Sequence[str]) -> dict[str, str]:
    """From the likes of `good=correct`, of which one text may have several, with commas between."""
    mapping = {}
    for pair in (pair for text in pairs for pair in text.split(",")):
        word, _, label = (part.strip() for part in pair.partition("="))
        if not word or not label:
            raise UsageError(f'--map takes WORD=LABEL, such as good=correct, and not "{pair}".')
        mapping[word] = label
    return mapping


def mapped(texts: Iterable[str], mapping: Mapping[str, object]) -> list[str]:
    """Case does not matter."""
    by_case = {word.casefold(): str(label) for word, label in mapping.items()}
    return [by_case.get(text.casefold(), text) for text in texts]

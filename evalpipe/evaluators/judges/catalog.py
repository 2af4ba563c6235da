"""The LLM judges. Those that differ only in prompt and labels are in prompts/presets.toml."""

import tomllib
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field as Constraint

from evalpipe.core.errors import UsageError
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import Field
from evalpipe.core.score import Score
from evalpipe.core.values import as_text
from evalpipe.evaluators.judges import strategies
from evalpipe.evaluators.judges.prompting import Prompter, prompt_file
from evalpipe.evaluators.registry import Family

family = Family("judges")

_MEANINGS = {
    "input": "The question or request.",
    "output": "The answer under test.",
    "expected": "The reference answer, or a list of them.",
    "context": "The retrieved text, or a list of passages.",
    "goal": "What the user came for.",
    "other": "The answer to compare with.",
}
_BACKGROUND = ("input", "expected", "context")
"""Shown to a judge of free-text criteria where the rows have them."""


def _judge(
    judgement: strategies.Judgement,
    own: Collection[str] = (),
    needs: Collection[str] = (),
    optional: Collection[str] = (),
    **options: Any,
) -> Evaluator:
    """Its inputs are the prompt's variables, less those that it fills itself, plus `needs`."""
    names = dict.fromkeys([*judgement.prompter.template.variables, *needs])
    fields = tuple(
        Field(name, Any, name not in optional, _MEANINGS.get(name))
        for name in names
        if name not in own
    )
    judgement = replace(judgement, optional=tuple(optional))
    options = {"bounds": (0, 1), "scores": (), **options}
    options["templates"] = (judgement.prompter.template,)
    if model := judgement.prompter.model:
        options["models"] = (model,)
    else:
        options["has_completion_function"] = True
    return Evaluator(judgement, "", fields, kind="llm", **options)


def _scale(scale: tuple[int, int]) -> tuple[int, int]:
    if scale[0] >= scale[1]:
        raise UsageError("needs a scale from low to high, such as [1, 5].", ("params", "scale"))
    return scale


def _bounds_of(scores: list[float]) -> tuple[float, float] | None:
    """From 0 to 1 if the scores lie within that, and otherwise their own range."""
    if not scores:
        return None
    widened = (min(0, *scores), max(1, *scores))
    if widened == (0, 1) or len(set(scores)) == 1:
        return widened
    return min(scores), max(scores)


def _classifier(
    prompter: Prompter, choices: Any, if_empty: Score | None, **options: Any
) -> Evaluator:
    scores = choices if isinstance(choices, dict) else dict.fromkeys(choices)
    if len(scores) < 2:
        raise UsageError("needs at least two choices.", ("params", "choices"))
    bounds = _bounds_of([score for score in scores.values() if score is not None])
    choices = {as_text(label): score for label, score in scores.items()}
    return _judge(
        strategies.Classify(prompter, if_empty, choices), bounds=bounds, choices=choices, **options
    )


@family.factory
def classifier(
    *,
    prompt: str,
    choices: dict[str | bool | int, float | None] | list[str],
    model: Any = None,
    completion_function: Any = None,
) -> Evaluator:
    """Your own judge: a `prompt` whose variables are its inputs, and labels with their scores."""
    return _classifier(Prompter.of(prompt, model, completion_function), choices, None)


def _preset(
    name: str,
    preset: dict[str, Any],
    *,
    prompt: str | None = None,
    model: Any = None,
    completion_function: Any = None,
) -> Evaluator:
    prompter = Prompter.of(prompt or prompt_file(f"{name}.txt"), model, completion_function)
    label = preset.get("if_empty")
    choices = preset["choices"]
    options = {key: preset[key] for key in ("direction", "optional") if key in preset}
    return _classifier(prompter, choices, Score(choices.get(label), label), **options)


for _name, _entry in tomllib.loads(prompt_file("presets.toml")).items():
    _labels = ", ".join(f"{label} ({score:g})" for label, score in _entry["choices"].items())
    family.register(
        _name, partial(_preset, _name, _entry), _preset, f"{_entry['doc']}\n\nLabels: {_labels}."
    )


@family.factory
def criteria(
    *,
    criteria: str,
    rubric: str | dict[str, str] | None = None,
    minimum_score: Annotated[float, Constraint(ge=0, le=1)] = 0.5,
    scale: tuple[int, int] = (0, 10),
    logprobs: bool = False,
    template: str | None = None,
    prompt: str | None = None,
    model: Any = None,
    completion_function: Any = None,
) -> Evaluator:
    """How well the output meets `criteria` in your own words: 0 to 1, with a label pass or fail.

    The judge rates on `scale`, guided by a `rubric` if there is one. `logprobs` weights the score
    by the judge's probabilities where the provider gives them. In a `template` (or `prompt`) of
    your own, {criteria} and {rubric} are filled in, and {text} is the output.
    """
    prompter = Prompter.of(
        template or prompt or prompt_file("criteria.txt"), model, completion_function
    )
    if isinstance(rubric, dict):
        rubric = "\n".join(f"{level}: {meaning}" for level, meaning in rubric.items())
    fixed = {"criteria": criteria} | ({"rubric": rubric} if rubric else {})
    for name in fixed.keys() - set(prompter.template.variables):
        raise UsageError(f"has a prompt with no {{{name}}}.", ("params", "template"))
    rate = strategies.Rate(
        prompter, Score(0, "fail"), fixed, _scale(scale), minimum_score, logprobs
    )
    optional = () if template or prompt else _BACKGROUND
    return _judge(
        rate,
        ("criteria", "rubric", "text"),
        ("output",),
        optional,
        choices=dict.fromkeys(("pass", "fail")),
    )


@family.factory
def multi_criteria(
    *,
    criteria: dict[str, str] | list[str],
    scale: tuple[int, int] = (0, 10),
    prompt: str | None = None,
    model: Any = None,
    completion_function: Any = None,
) -> Evaluator:
    """A score from 0 to 1 for each of several `criteria` (name: description), from one request."""
    prompter = Prompter.of(prompt or prompt_file("multi_criteria.txt"), model, completion_function)
    named = criteria if isinstance(criteria, dict) else {name: name for name in criteria}
    if not named:
        raise UsageError("needs at least one criterion.", ("params", "criteria"))
    rate = strategies.RateSeveral(prompter, Score(0), named, _scale(scale))
    return _judge(rate, ("criteria",), (), () if prompt else _BACKGROUND, scores=tuple(named))


@family.factory
def pairwise(
    *,
    criteria: str = "Which answer serves the request better: more correct first, then more useful?",
    prompt: str | None = None,
    model: Any = None,
    completion_function: Any = None,
) -> Evaluator:
    """Whether `output` beats `other`: win (1), tie (0.5) or loss (0), asked in both orders."""
    prompter = Prompter.of(prompt or prompt_file("pairwise.txt"), model, completion_function)
    if not {"first", "second"} <= set(prompter.template.variables):
        raise UsageError("needs {first} and {second} in its prompt.", ("params", "prompt"))
    prefer = strategies.Prefer(prompter, Score(0, "loss"), criteria)
    return _judge(prefer, ("first", "second", "criteria"), ("output", "other"), ("input",))


@family.factory
def faithfulness(
    *, prompt: str | None = None, model: Any = None, completion_function: Any = None
) -> Evaluator:
    """The share of the output's claims that the context supports. One with no claim is skipped."""
    prompter = Prompter.of(prompt or prompt_file("faithfulness.txt"), model, completion_function)
    return _judge(strategies.CheckClaims(prompter, Score(0)), optional=("input",))


@family.factory
def context_recall(
    *, prompt: str | None = None, model: Any = None, completion_function: Any = None
) -> Evaluator:
    """The share of the reference answer's claims that the retrieved context supports."""
    prompter = Prompter.of(prompt or prompt_file("context_recall.txt"), model, completion_function)
    return _judge(strategies.CheckClaims(prompter, Score(0)), optional=("input",))


@family.factory
def context_precision(
    *, prompt: str | None = None, model: Any = None, completion_function: Any = None
) -> Evaluator:
    """Whether the useful passages come first: the average precision of the retrieved context."""
    prompter = Prompter.of(
        prompt or prompt_file("context_precision.txt"), model, completion_function
    )
    rank = strategies.RankPassages(prompter, Score(0))
    return _judge(rank, needs=("context",), optional=("expected",))

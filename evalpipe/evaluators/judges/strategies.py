"""The kinds of judgement: each asks for a verdict of its own shape, and scores it."""

import asyncio
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from evalpipe.core.score import Score
from evalpipe.core.values import as_text, unpacked
from evalpipe.evaluators.judges import parsing
from evalpipe.evaluators.judges.parsing import Verdict, explanation_of, label_of, part, score_of
from evalpipe.evaluators.judges.prompting import Prompter
from evalpipe.llm.reply import Reply

Choices = Mapping[str, float | None]
Scale = tuple[int, int]


@dataclass(frozen=True)
class Judgement:
    """A way to ask a judge for a verdict and to score it.

    `if_empty` is the score of a row whose output or context is blank, given with no call.
    """

    prompter: Prompter
    if_empty: Score | None
    optional: tuple[str, ...] = field(default=(), kw_only=True)

    async def __call__(self, /, **values: Any) -> Any:
        blank = [name for name, value in values.items() if not as_text(unpacked(value)).strip()]
        for name in blank:
            if name in self.optional:
                del values[name]
        if blank and self.if_empty:
            for name in ("expected", "goal"):
                if name in blank and name in values:
                    return Score(explanation=f'"{name}" is empty')
            for name in ("output", "context"):
                if name in blank and name in values:
                    return self.empty(replace(self.if_empty, explanation=f'"{name}" is empty'))
        found = await self.judge(values)
        if isinstance(found, dict):
            return {name: self.prompter.signed(score) for name, score in found.items()}
        return self.prompter.signed(found)

    def empty(self, score: Score) -> Any:
        return score

    async def judge(self, values: dict[str, Any]) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Classify(Judgement):
    """A judgement that picks one of some labels."""

    choices: Choices

    async def judge(self, values: dict[str, Any]) -> Any:
        def read(verdict: Verdict, _: Reply) -> Score:
            label = label_of(verdict, self.choices)
            return Score(self.choices[label], label, explanation_of(verdict))

        return await self.prompter.ask(values, parsing.labelled(self.choices), read, self.choices)


@dataclass(frozen=True)
class Rate(Judgement):
    """A judgement that gives a rating on a scale.

    `fixed` fills the prompt's slots for the criteria and the rubric.
    """

    fixed: Mapping[str, str]
    scale: Scale
    minimum: float
    logprobs: bool

    async def judge(self, values: dict[str, Any]) -> Any:
        def read(verdict: Verdict, reply: Reply) -> Score:
            given = score_of(verdict, self.scale)
            weighted = _expected_score(reply, given, self.scale) if self.logprobs else None
            score = _share(given if weighted is None else weighted, self.scale)
            facts = {"weighted": weighted is not None} if self.logprobs else {}
            label = "pass" if score >= self.minimum - 1e-12 else "fail"
            return Score(score, label, explanation_of(verdict), metadata=facts)

        values = {"text": values.get("output"), **values, **self.fixed}
        return await self.prompter.ask(values, parsing.scaled(self.scale), read, (), self.logprobs)


def _share(value: float, scale: Scale) -> float:
    return (value - scale[0]) / (scale[1] - scale[0])


def _expected_score(reply: Reply, given: int, scale: Scale) -> float | None:
    """The mean of the scores that the judge might have written, by their probability (G-Eval)."""
    tokens = reply.logprobs or []
    keys = list(re.finditer(r'"score"\s*:\s*"?(?=\d)', "".join(t["token"] for t in tokens)))
    position = 0
    if keys:
        for token in tokens:
            position += len(token["token"])
            if position > keys[-1].end():
                if token["token"].strip(' ":,}\n') != str(given):  # "10" came as "1" and "0"
                    return None
                chances = [
                    (int(text), math.exp(option["logprob"]))
                    for option in token.get("top_logprobs") or ()
                    if (text := option["token"].strip(' ":,}\n')).isdecimal()
                    and scale[0] <= int(text) <= scale[1]
                ]
                total = sum(chance for _, chance in chances)
                return sum(score * chance for score, chance in chances) / total if total else None
    return None


@dataclass(frozen=True)
class RateSeveral(Judgement):
    """A judgement that gives a rating for each of several criteria."""

    criteria: Mapping[str, str]
    scale: Scale

    def empty(self, score: Score) -> Any:
        return dict.fromkeys(self.criteria, score)

    async def judge(self, values: dict[str, Any]) -> Any:
        def read(verdict: Verdict, _: Reply) -> dict[str, Score]:
            parts = {name: part(verdict, name, dict) for name in self.criteria}
            return {
                name: Score(
                    _share(score_of(own, self.scale), self.scale), None, explanation_of(own)
                )
                for name, own in parts.items()
            }

        listed = "\n".join(f"- {name}: {text}" for name, text in self.criteria.items())
        schema = parsing.shape(**dict.fromkeys(self.criteria, parsing.scaled(self.scale)))
        return await self.prompter.ask(values | {"criteria": listed}, schema, read)


@dataclass(frozen=True)
class Prefer(Judgement):
    """A judgement of which of two outputs is better.

    It asks in both orders. A judge that favours a position contradicts itself, which is a tie.
    """

    criteria: str

    async def judge(self, values: dict[str, Any]) -> Any:
        labels = {"first": 1.0, "second": 0.0, "tie": 0.5}

        def read(verdict: Verdict, _: Reply) -> tuple[float, str | None]:
            return labels[label_of(verdict, labels)], explanation_of(verdict)

        async def ask(first: str, second: str) -> Any:
            order = {"first": values[first], "second": values[second], "criteria": self.criteria}
            return await self.prompter.ask(values | order, parsing.labelled(labels), read, labels)

        both = [ask("output", "other"), ask("other", "output")]
        outcomes: list[Any] = await asyncio.gather(*both, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        (ahead, why), (behind, why_again) = outcomes
        score = (ahead + 1 - behind) / 2
        label = "tie"
        if score != 0.5:
            label = "win" if score > 0.5 else "loss"
        return Score(score, label, f"Shown first: {why}\nShown second: {why_again}")


@dataclass(frozen=True)
class CheckClaims(Judgement):
    """The share of a text's claims that the context supports. A text with none is skipped."""

    async def judge(self, values: dict[str, Any]) -> Any:
        labels = ("supported", "unsupported")

        def read(verdict: Verdict, _: Reply) -> Score:
            claims = part(verdict, "claims", list)
            held = [label_of(claim, labels) == "supported" for claim in claims]
            if not claims:
                return Score(explanation="the text makes no claim to check")
            faults = [
                f"Unsupported: {claim.get('claim')} ({explanation_of(claim)})"
                for claim, holds in zip(claims, held, strict=True)
                if not holds
            ]
            told = "\n".join([f"{sum(held)} of {len(held)} claims are supported.", *faults])
            return Score(sum(held) / len(held), None, told, metadata={"claims": claims})

        claim = parsing.labelled(labels, claim={"type": "string"})
        schema = parsing.shape(claims={"type": "array", "items": claim})
        return await self.prompter.ask(values, schema, read)


@dataclass(frozen=True)
class RankPassages(Judgement):
    """The average precision of the passages, in the order retrieved, with the judge's relevance."""

    async def judge(self, values: dict[str, Any]) -> Any:
        labels = ("useful", "not useful")
        cell = unpacked(values["context"])
        texts = map(as_text, cell if isinstance(cell, list) else [cell])
        passages = {f"passage_{number}": text for number, text in enumerate(texts, 1)}

        def read(verdict: Verdict, _: Reply) -> Score:
            parts = {name: part(verdict, name, dict) for name in passages}
            said = {name: label_of(own, labels) for name, own in parts.items()}
            ranks = [rank for rank, label in enumerate(said.values(), 1) if label == "useful"]
            score = sum(n / rank for n, rank in enumerate(ranks, 1)) / max(len(ranks), 1)
            told = (f"{name}, {said[name]}: {explanation_of(own)}" for name, own in parts.items())
            return Score(score, None, "\n".join(told))

        numbered = [f"[{name}] {text}" for name, text in passages.items()]
        schema = parsing.shape(**dict.fromkeys(passages, parsing.labelled(labels)))
        return await self.prompter.ask(values | {"context": numbered}, schema, read)

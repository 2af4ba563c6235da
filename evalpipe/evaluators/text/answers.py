"""Finds the part of an output that is marked as its answer."""

import re

_MARK = re.compile(
    r"(?:(?<!wrong )(?<!incorrect )\b(?:answer|(?:correct|best|right) (?:option|choice))[*\"]*"
    r"(?:\s+(?:is|would be|must be|should be)\b\**\s*:?|\s*[:=：])"
    r"|<answer>|^####(?= *[-$]?[\d.,/]+\s*$)|答案(?:[是为][:：]?|[:：]))",
    re.IGNORECASE | re.MULTILINE,
)
_CLAUSE = re.compile(r"[\s*]*(.*?)(?:</answer>|\n|[.!?] +(?=[A-Z])|。|\Z)")
_LIST_FOLLOWS = re.compile(r"[\s*]*\n\s*1[.)] ")
_UNSURE = re.compile(r"\b(whether|if|unless)( the)?( \w+)? \Z", re.IGNORECASE)


def without_thinking(text: str) -> str:
    """What follows a model's reasoning, if the text holds any."""
    return re.split(r"</think(?:ing)?>", text)[-1].strip() if "</think" in text else text


def boxed(text: str) -> str | None:
    """What the last \\boxed{...} holds."""
    start = max(text.rfind(r"\boxed{"), text.rfind(r"\fbox{"))
    if start < 0:
        return None
    opening = text.index("{", start)
    depth = 0
    for brace in re.finditer("[{}]", text[opening:]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[opening + 1 : opening + brace.start()]
    return None


def marked(text: str) -> list[str]:
    """The rest of the sentence after each mark such as "Answer:" or "the answer is"."""
    marks = [
        mark
        for mark in _MARK.finditer(text)
        if not _LIST_FOLLOWS.match(text, mark.end())
        and not _UNSURE.search(text[max(0, mark.start() - 30) : mark.start()])
    ]
    clauses = (_CLAUSE.match(text, mark.end(), mark.end() + 500) for mark in marks)
    return [clause[1] for clause in clauses if clause]

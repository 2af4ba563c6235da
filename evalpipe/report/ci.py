"""Results for CI systems, as JUnit XML, and for pull-request comments, as Markdown."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from evalpipe.report import overview, wording
from evalpipe.results.run import Run
from evalpipe.results.sweep import Sweep

_COMPLETE = "run is complete"


@dataclass(frozen=True)
class _Case:
    """A JUnit test case. `fault` is the element that holds the reason if it did not pass."""

    title: str
    passed: bool
    reason: str
    fault: Literal["error", "failure"]


def junit(sweep: Sweep) -> str:
    """A suite for each run. Its cases are the run's completeness and each of its gates."""
    suites = []
    for run, label in zip(sweep, sweep.labels, strict=True):
        cases = [_Case(_COMPLETE, run.is_complete, run.summary["incomplete"] or "", "error")]
        for gate in run.summary["gates"]:
            cases.append(_Case(f"gate {gate['metric']}", gate["passed"], gate["reason"], "failure"))
        name = run.name if label == run.name else f"{run.name} {label}"
        suites.append(_suite(name, cases, run.summary["seconds"]))
    return _xml(suites)


def junit_of_error(name: str, error: str) -> str:
    """For a command that ended with no result."""
    return _xml([_suite(name, [_Case(_COMPLETE, False, error, "error")], seconds=0)])


def _suite(name: str, cases: Sequence[_Case], seconds: float) -> ElementTree.Element:
    name = wording.printable(name)
    faults = [case.fault for case in cases if not case.passed]
    suite = ElementTree.Element(
        "testsuite",
        name=name,
        tests=str(len(cases)),
        failures=str(faults.count("failure")),
        errors=str(faults.count("error")),
        time=str(seconds),
    )
    for case in cases:
        title = wording.printable(case.title)
        reason = wording.printable(case.reason)
        element = ElementTree.SubElement(suite, "testcase", classname=name, name=title)
        if case.passed:
            ElementTree.SubElement(element, "system-out").text = reason
        else:
            ElementTree.SubElement(element, case.fault, message=reason).text = reason
    return suite


def _xml(suites: Sequence[ElementTree.Element]) -> str:
    root = ElementTree.Element("testsuites", name="evalpipe")
    root.extend(suites)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"


def _text(value: object) -> str:
    """Text that stays text: no markup, link or mention."""
    flat = " ".join(wording.printable(value).split())
    escaped = re.sub(r"[\\`*\[\]|~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", flat)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8203;")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """The lines of a table and a blank one, or none if it has no rows."""
    first, *body = (f"| {' | '.join(map(_text, cells))} |" for cells in (header, *rows))
    if not body:
        return []
    return [first, "|" + " --- |" * len(header), *body, ""]


def markdown(sweep: Sweep) -> str:
    """The outcome, the gates, the metrics and the verdicts."""
    title = f"### {_text(sweep[0].name)}{_outcome(sweep)}"
    lines = [title, "", _text(overview.headline(sweep)), ""]
    if len(sweep) > 1:
        lines += _comparison(sweep)
    for run, label in zip(sweep, sweep.labels, strict=True):
        heading = f"**{_text(label)}**: " if len(sweep) > 1 else ""
        lines += [heading + _text(_facts(run)), "", *_gates(run), *_metrics(run)]
    return "\n".join(lines)


def markdown_of_error(name: str, error: str) -> str:
    """For a command that ended with no result. The error is a code block, so it stays text."""
    block = "".join(f"    {line}\n" for line in wording.printable(error).splitlines())
    return f"### {_text(name)}: ❌ no result\n\n{block}"


def _outcome(sweep: Sweep) -> str:
    """The end of the title. Complete runs with no gate have nothing to pass."""
    if not all(run.is_complete for run in sweep):
        return ": ❌ incomplete"
    if not any(run.summary["gates"] for run in sweep):
        return ""
    return ": ✅ passed" if sweep.passed else ": ❌ a gate failed"


def _comparison(sweep: Sweep) -> list[str]:
    verdicts = (
        [
            each["metric"],
            sweep.label(each["candidate"]),
            wording.number(each["difference"], signed=True),
            wording.interval(each["ci"], signed=True),
            wording.p_value(each["p"]),
            "; ".join([wording.verdict(each), *wording.remarks(each)]),
        ]
        for each in sweep.comparisons
    )
    lines = _table(["Metric", "Candidate", "Difference", "Interval", "p", "Verdict"], verdicts)
    if correction := wording.correction(sweep):
        lines += [_text(correction), ""]
    ranks = ([each["metric"], wording.ranking(sweep, each)] for each in sweep.ranking)
    return lines + _table(["Metric", "Ranking"], ranks)


def _facts(run: Run) -> str:
    facts = [wording.size(run), wording.origin(run), wording.money(run), wording.early_stop(run)]
    return " · ".join(filter(None, [*facts, run.summary["incomplete"]]))


def _gates(run: Run) -> list[str]:
    rows = (
        [gate["metric"], "✅ passed" if gate["passed"] else "❌ failed", gate["reason"]]
        for gate in run.summary["gates"]
    )
    return _table(["Gate", "Outcome", "Why"], rows)


def _metrics(run: Run) -> list[str]:
    rows = []
    for name, figures in run.metrics.items():
        value, ends = wording.figure(run, name)
        title = wording.title(run, name)
        rows.append([title, wording.number(value), wording.interval(ends), wording.counts(figures)])
    return _table(["Metric", "Value", "95% interval", "Counts"], rows)

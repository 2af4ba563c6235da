"""Results for CI systems, as JUnit XML, and for pull-request comments, as Markdown."""

import re
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from evalpipe.report import overview, wording
from evalpipe.results.sweep import Sweep


def junit(sweep: Sweep) -> str:
    """A suite for each run. Its cases are the run's completeness and each of its gates."""
    root = ElementTree.Element("testsuites", name="evalpipe")
    for run, label in zip(sweep, sweep.labels, strict=True):
        summary, gates = run.summary, run.summary["gates"]
        name = wording.printable(run.name if label == run.name else f"{run.name} {label}")
        facts = {
            "tests": len(gates) + 1,
            "failures": sum(not gate["passed"] for gate in gates),
            "errors": int(not run.is_complete),
            "time": summary["seconds"],
        }
        attributes = {"name": name} | {key: str(fact) for key, fact in facts.items()}
        suite = ElementTree.SubElement(root, "testsuite", attributes)
        cases = [("run is complete", "error", run.is_complete, summary["incomplete"] or "")]
        cases += [(f"gate {g['metric']}", "failure", g["passed"], g["reason"]) for g in gates]
        for title, fault, passed, reason in cases:
            case = ElementTree.SubElement(
                suite, "testcase", classname=name, name=wording.printable(title)
            )
            told = ElementTree.SubElement(case, "system-out" if passed else fault)
            told.text = wording.printable(reason)
            told.attrib |= {} if passed else {"message": told.text}
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"


def _text(value: object) -> str:
    """Text that stays text: no markup, link or mention."""
    flat = " ".join(wording.printable(value).split())
    escaped = re.sub(r"[\\`*\[\]|~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", flat)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8203;")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(map(_text, cells))} |" for cells in (header, *rows)]
    return [lines[0], "|" + " --- |" * len(header), *lines[1:], ""] if lines[1:] else []


def markdown(sweep: Sweep) -> str:
    """The outcome, the gates, the metrics and the verdicts."""
    is_whole = all(run.is_complete for run in sweep)
    outcome = "passed" if sweep.passed else "a gate failed" if is_whole else "incomplete"
    has_gates = any(run.summary["gates"] for run in sweep)
    ending = f": {'✅' if sweep.passed else '❌'} {outcome}" if has_gates or not is_whole else ""
    lines = [f"### {_text(sweep[0].name)}{ending}", "", _text(overview.headline(sweep)), ""]
    lines += _table(
        ["Metric", "Candidate", "Difference", "Interval", "p", "Verdict"],
        (
            [
                each["metric"],
                sweep.label(each["candidate"]),
                wording.number(each["difference"], signed=True),
                wording.interval(each["ci"], signed=True),
                wording.p_value(each["p"]),
                "; ".join([wording.verdict(each), *wording.remarks(each)]),
            ]
            for each in sweep.comparisons
        ),
    )
    if len(sweep) > 1:
        lines += [_text(told) + "\n" for told in [wording.correction(sweep)] if told]
        ranks = ([each["metric"], wording.ranking(sweep, each)] for each in sweep.ranking)
        lines += _table(["Metric", "Ranking"], ranks)
    for run in sweep:
        facts = [
            wording.size(run),
            wording.origin(run),
            wording.money(run),
            wording.early_stop(run),
        ]
        heading = f"**{_text(sweep.label(run.id))}**: " if len(sweep) > 1 else ""
        lines += [
            heading + _text(" · ".join(filter(None, [*facts, run.summary["incomplete"]]))),
            "",
        ]
        marks = {True: "✅ passed", False: "❌ failed"}
        gates = ([g["metric"], marks[g["passed"]], g["reason"]] for g in run.summary["gates"])
        lines += _table(["Gate", "Outcome", "Why"], gates)
        figures = {name: wording.figure(run, name) for name in run.metrics}
        lines += _table(
            ["Metric", "Value", "95% interval", "Counts"],
            (
                [
                    wording.title(run, name),
                    wording.number(value),
                    wording.interval(ends),
                    wording.counts(run.metrics[name]),
                ]
                for name, (value, ends) in figures.items()
            ),
        )
    return "\n".join(lines)

"""Has a model write a test set from passages, as an ordinary run of a prompt target."""

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from evalpipe.config import forms
from evalpipe.config.names import Names
from evalpipe.config.objects import Builder
from evalpipe.core.call import Usage
from evalpipe.core.errors import Stop, UsageError, suggest
from evalpipe.core.secrets import load_environment
from evalpipe.core.table import Row, rows_of
from evalpipe.core.values import preview
from evalpipe.data import datasets
from evalpipe.data.readers.sources import matching
from evalpipe.engine.command import Command
from evalpipe.engine.estimate import Estimator
from evalpipe.engine.pipeline import Options
from evalpipe.engine.plan import Plan
from evalpipe.engine.planning.planner import plan
from evalpipe.engine.runner import execute
from evalpipe.evaluators.judges import parsing
from evalpipe.generate import passages
from evalpipe.generate.passages import Passage
from evalpipe.generate.screening import REASONS, Screen
from evalpipe.llm.model import Model
from evalpipe.report import wording
from evalpipe.results.run import Run

TAG = "model-written"

_PROMPTS = resources.files(__package__) / "prompts"
_KINDS = tomllib.loads((_PROMPTS / "kinds.toml").read_text(encoding="utf-8"))
_SCHEMA = parsing.shape(**{key: {"type": "string"} for key in ("question", "answer", "quote")})
_MOST_TRIES = 2
"""How many passages may be tried for each row that is wanted."""
_NAMED_FILES = 20


@dataclass(frozen=True)
class Order:
    """The test set that is wanted. `documents` are files, folders or globs."""

    documents: Sequence[str | Path]
    model: Any
    rows: int = 100
    kinds: Sequence[str] = ("question",)
    seed: int = 0
    max_cost: float | None = None


@dataclass
class _Writer:
    """Writes one test set. Its rounds share one command, and so one budget."""

    order: Order
    command: Command
    screen: Screen = field(default_factory=Screen)
    rows: list[Row] = field(default_factory=list)
    spent: Usage = field(default_factory=Usage)
    requests: dict[str, int] = field(default_factory=lambda: {"sent": 0, "replayed": 0})
    notes: list[str] = field(default_factory=list)

    def kind_at(self, place: int) -> str:
        """The kinds take turns, by a passage's place in the sample."""
        return self.order.kinds[place % len(self.order.kinds)]

    def plan_for(self, some: list[Passage], start: int) -> Plan:
        """`start` is the place of the first in the sample."""
        model = Model.of(self.order.model)
        rows = (_request(passage, self.kind_at(place)) for place, passage in enumerate(some, start))
        prompt = (_PROMPTS / "request.txt").read_text(encoding="utf-8").rstrip()
        document = {
            "name": "test set",
            "dataset": {"rows": rows},
            # Nothing is measured here, so any earlier reply serves, even from one's own server.
            "model": {"name": model.name, "version": "any", **model.options},
            "target": {"prompt": prompt, "schema": _SCHEMA},
            "evaluators": {},
            "execution": {"max_cost": self.order.max_cost, "max_error_rate": 1},
        }
        spec = forms.validated(forms.with_named_models(document))
        return plan(Builder(Names(Path()), self.command).pipeline(spec), self.command)

    def write(self, sampled: list[Passage], first_plan: Plan) -> int:
        """Try further passages for those that are dropped. Gives the number that were tried."""
        tried = 0
        while some := sampled[tried : tried + self.order.rows - len(self.rows)]:
            planned = self.plan_for(some, tried) if tried else first_plan
            self._keep_replies(self._run(planned), some, tried)
            tried += len(some)
        return tried

    def _run(self, planned: Plan) -> Run:
        (run,) = execute([planned], self.command)
        summary = run.summary
        self.spent.add(Usage(cost=summary["spent"]))
        self.requests["sent"] += summary["requests"]["sent"]
        self.requests["replayed"] += summary["requests"]["replayed"]
        for each in summary["errors"][:1]:
            self.notes.append(f"a request failed: {preview(each['error'], 300)}")
        if summary["stopped"] or (summary["error_rate"] == 1 and not self.rows):
            why = summary["incomplete"] or summary["errors"][0]["error"]
            raise Stop(
                f"no test set was stored: {why}. Run it again to go on; the replies are kept."
            )
        return run

    def _keep_replies(self, run: Run, some: list[Passage], start: int) -> None:
        # Only these columns: a row's trace is many times the size of its reply.
        batches = run.reader("rows").batches(["output", "target_error"])
        results = (row for batch in batches for row in rows_of(batch))
        for place, (passage, result) in enumerate(zip(some, results, strict=True), start):
            if result.get("target_error"):
                self.screen.dropped["failed"] += 1
            elif self.screen.keeps(reply := _parsed(result["output"]), passage):
                self.rows.append(_row(passage, self.kind_at(place), reply))


def write_test_set(
    name: str, order: Order, tags: Sequence[str], options: Options, tell: Callable[[str], object]
) -> dict[str, Any]:
    """Store it as the next version of `name`. With `dry_run`, give only the estimate."""
    load_environment()
    datasets.check_name(name)
    sample = _sample(order)
    for text in _unread_notes(sample):
        tell(text)
    with Command(options, ["generate", name]) as command:
        writer = _Writer(order, command)
        facts = {"files": sample.files, "passages": sample.total, "unread": sample.unread}
        first_plan = writer.plan_for(sample.passages[: order.rows], 0)
        estimate = Estimator(command).estimate(first_plan)
        tell(_estimate_note(estimate, sample))
        if options.dry_run:
            return facts | {"estimate": {key: estimate[key] for key in ("rows", "tokens", "cost")}}
        tried = writer.write(sample.passages, first_plan)
    dropped = dict(writer.screen.dropped)
    why = "; ".join(f"{count:,} as {REASONS[key]}" for key, count in dropped.items() if count)
    if not writer.rows:
        raise Stop(f"no test set was stored, since every question was dropped: {why}.")
    notes = list(dict.fromkeys(writer.notes))
    if why:
        notes.append(f"dropped {why}")
    if len(writer.rows) < order.rows:
        cause = "there are no more passages" if tried == sample.total else "too many were dropped"
        kept = wording.plural(len(writer.rows), "row")
        notes.append(f"kept {kept} of the {order.rows:,} asked for: {cause}")
    notes.append("a model wrote these rows. Read them before they gate anything.")
    info = datasets.create(name, writer.rows, [*tags, TAG], options.outputs)
    if info["version"] > 1:
        notes.append("this version is written afresh, and has no edits from earlier ones")
    facts |= {"dropped": dropped, "requests": writer.requests, "spent": writer.spent.cost}
    return info | facts | {"notes": notes}


def _sample(order: Order) -> passages.Sample:
    for kind in order.kinds:
        if kind not in _KINDS["tasks"]:
            raise UsageError(f'There is no kind "{kind}".{suggest(kind, _KINDS["tasks"])}')
    if order.rows < 1 or not order.kinds:
        raise UsageError("A test set needs at least one row, and one kind.")
    paths: dict[Path, None] = {}
    for pattern in order.documents:
        path = Path(pattern).expanduser()
        found = _files_in(path) if path.is_dir() else matching(path)
        if not found:
            raise UsageError(f'There is no file "{pattern}".')
        paths |= dict.fromkeys(found)
    sample = passages.sample(paths, order.rows * _MOST_TRIES, order.seed)
    if not sample.passages:
        raise UsageError(" ".join(["No document could be read.", *sample.unread[:3]]))
    return sample


def _files_in(folder: Path) -> list[Path]:
    """Hidden ones are left out, as they are by a glob."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(folder).parts)
    )


def _unread_notes(sample: passages.Sample) -> list[str]:
    notes = [f"left out: {text}" for text in sample.unread[:_NAMED_FILES]]
    if (more := len(sample.unread) - _NAMED_FILES) > 0:
        notes.append(f"left out {wording.plural(more, 'more file')}, which --json names")
    return notes


def _estimate_note(estimate: dict[str, Any], sample: passages.Sample) -> str:
    found = f"{wording.plural(sample.total, 'passage')} in {wording.plural(sample.files, 'file')}"
    price = (
        "at an unknown price"
        if estimate["cost"] is None
        else f"for about {wording.dollars(estimate['cost'])}"
    )
    requests = wording.plural(estimate["stages"][1]["to_compute"], "request")
    return f"{found}: {requests} to send {price}, and one more for each question that is dropped"


def _request(passage: Passage, kind: str) -> Row:
    """The variables of the prompt."""
    styles = _KINDS["styles"]
    return {
        "section": passage.section,
        "passage": passage.text,
        "task": _KINDS["tasks"][kind],
        "style": styles[int(passage.key, 16) % len(styles)],
    }


def _parsed(output: Any) -> Any:
    """A model that takes no schema may put its JSON in a code fence."""
    try:
        return parsing.parse(output) if isinstance(output, str) else output
    except parsing.Unreadable:
        return None


def _row(passage: Passage, kind: str, reply: dict[str, str]) -> Row:
    row = {
        "id": f"{kind}-{passage.key[:12]}",
        "input": reply["question"].strip(),
        "expected": reply["answer"].strip(),
        "context": passage.text,
        "relevant_ids": [] if kind == "unanswerable" else [passage.document],
        "quote": reply["quote"].strip(),
        "source": passage.source,
        "section": passage.section,
        "kind": kind,
    }
    return row | {"goal": row["input"]} if kind == "goal" else row

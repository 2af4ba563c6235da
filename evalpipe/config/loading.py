"""From a spec file and its overrides to a plan for each run, with every error at its line."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from evalpipe.cache.project import loaded_sources, relative
from evalpipe.config import forms, interpolation, overrides
from evalpipe.config.composing import Composer
from evalpipe.config.names import Names, start_afresh
from evalpipe.config.objects import Builder
from evalpipe.config.overrides import Override
from evalpipe.config.yaml_files import YamlFile
from evalpipe.core.errors import Key, UsageError
from evalpipe.core.secrets import load_environment
from evalpipe.data.readers.files import suffix_of
from evalpipe.data.readers.sources import SUFFIXES
from evalpipe.engine.command import Command
from evalpipe.engine.pipeline import Options, Pipeline
from evalpipe.engine.plan import Plan
from evalpipe.engine.planning.planner import plan
from evalpipe.llm.session import JUDGE, Session

Build = Callable[[Session | None], Pipeline]

_LIMIT = re.compile(r"[+~]*(execution|gates)\.|[^=]*\.(concurrency|rpm|tpm|price)\b")
_NAMES_JUDGE = re.compile(rf"""Model\(\s*["']{JUDGE}["']""")


@dataclass
class Places:
    """Where each key of a spec was set."""

    files: list[tuple[Key, YamlFile]]
    overrides: list[Override] = field(default_factory=list)

    @contextmanager
    def named(self) -> Iterator[None]:
        """Open a UsageError's message with the file and line, or the override, of its key."""
        try:
            yield
        except UsageError as error:
            message = str(error)
            is_placed = not error.key or ":" in message.partition(" ")[0]
            if not is_placed:
                message = f"{self._find(error.key)}: {message}"
            raise UsageError(message) from None

    def _find(self, key: Key) -> str:
        key = tuple(map(str, key))
        options = []
        for prefix, file in self.files:
            for inner, line in file.lines.items():
                own = tuple(map(str, prefix + inner))
                if own == key[: len(own)]:
                    options.append((len(own), f"{file.path}:{_line_of(key, own, file, line)}"))
        depth, place = max(options, key=lambda option: option[0])
        for override in reversed(self.overrides):
            own = tuple(map(str, override.key))
            if key[: len(own)] == own or (own[: len(key)] == key and depth < len(key)):
                return f"the override {override.name}"
        return place


def _line_of(key: Key, found: Key, file: YamlFile, line: int) -> int:
    """From the line of the nearest key, to that of a list's item or a template's variable."""
    wanted = str(key[len(found)]).strip("{}") if len(key) > len(found) else ""
    if wanted and (str(key[-1]).startswith("{") or found == ("evaluators",)):
        lines = file.text.splitlines()[line - 1 :]
        is_variable = "{" in str(key[-1])
        spellings = ["{" + wanted + "}", "{{ " + wanted + " }}"] if is_variable else [wanted]
        for number, text in enumerate(lines, line):
            if any(spelling in text for spelling in spellings):
                return number
    return line


def command_for(path: Path, texts: Sequence[str], options: Options) -> Command:
    """`--resume` goes on with the same spec and overrides, apart from those that set limits."""
    defining = [text for text in texts if not _LIMIT.match(text)]
    return Command(options, [relative(path), sorted(defining)])


def load_plans(path: Path, texts: Sequence[str], command: Command) -> tuple[list[Plan], Places]:
    """Every run of the sweep is checked before any of them starts."""
    if not path.is_file():
        raise UsageError(f"There is no spec {path}.{Names(Path()).near(str(path))}")
    load_environment(path.parent)
    start_afresh()
    is_data = suffix_of(path) in SUFFIXES  # then the overrides are the rest of the spec
    main = YamlFile(path, "", {"dataset": str(path)}, {(): 1}) if is_data else YamlFile.read(path)
    if not isinstance(main.value, dict):
        raise UsageError(f"{path}:1: a spec should have keys such as `dataset` and `evaluators`.")
    composer = Composer(main)
    builder = Builder(Names(Path() if is_data else path.parent), command)
    places = Places([((), main)])
    plans = []
    used = set()
    builds = []
    for given in overrides.sweep(texts):
        with places.named():
            composed = composer.compose(given)
            places.files = composed.files
            places.overrides = composed.overrides
            document = {"name": path.stem} | composed.document
            for override in composed.overrides:
                document = overrides.apply(document, override)
            builds.append(_build(document, given, builder))
            plans.append(plan(builds[-1](None), command))
            used |= _used(composed.overrides, document, plans[-1])
    _check_used(places.overrides, used, path)
    if any(each.pipeline.env != plans[0].pipeline.env for each in plans):
        plans = [
            replace(each, replan=partial(_replan, build, each.session, command))
            for each, build in zip(plans, builds, strict=True)
        ]
    return plans, places


def _check_used(given: list[Override], used: set[str], path: Path) -> None:
    for override in given:
        name = override.name
        if override.key[0] in ("model", "judge", "vars") and name not in used:
            message = f"The override of `{name}` would change nothing: {path} never uses it."
            if name == "model":
                message += ' Pass it to the target, as in params: {model: "${model}"}.'
            raise UsageError(message)


def _replan(build: Build, session: Session, command: Command) -> Plan:
    session.ledger.forget_usage()
    return plan(build(session), command)


def _build(document: dict[str, Any], given: list[Override], builder: Builder) -> Build:
    whole, stored = interpolation.resolved(forms.with_named_models(document))
    notes = []
    if any(override.name == "baseline" and override.value is None for override in given):
        whole["gates"] = _without_drops(whole.get("gates"))
        notes.append("baseline=null: no max_drop is checked")
    spec = forms.validated(forms.expanded(whole))
    if not spec.evaluators:
        raise UsageError("`evaluators` is empty, so nothing would be scored.", ("evaluators",))
    values = {o.name: interpolation.masked(o.value, o.key) for o in given if o.sign != "~"}
    values |= {f"~{override.name}": None for override in given if override.sign == "~"}
    return lambda session: builder.pipeline(
        spec, session, spec=stored, overrides=values, notes=notes
    )


def _without_drops(gates: Any) -> Any:
    if not isinstance(gates, dict) or not all(isinstance(gate, dict) for gate in gates.values()):
        return gates or {}
    drops = ("max_drop", "significant")
    rest = {name: {k: v for k, v in gate.items() if k not in drops} for name, gate in gates.items()}
    return {name: gate for name, gate in rest.items() if gate.keys() - {"min_scored"}}


def _used(given: list[Override], document: dict[str, Any], made: Plan) -> set[str]:
    """The names of the overrides that something in this run reads."""
    read = interpolation.references(document)
    named = {model.name for stage in made.stages for model in stage.models}
    if JUDGE in named or any(_NAMES_JUDGE.search(text) for text in loaded_sources().values()):
        read.append("judge")
    if made.pipeline.target and made.pipeline.target.kind == "prompt":
        read.append("model")
    return {
        override.name
        for override in given
        for name in read
        if f"{override.name}.".startswith(f"{name}.") or name.startswith(f"{override.name}.")
    }

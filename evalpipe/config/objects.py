"""From a checked Spec to the objects that the engine runs."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evalpipe.cache.project import relative
from evalpipe.config.literals import rewritten
from evalpipe.config.names import Names, described
from evalpipe.config.overrides import is_prompt
from evalpipe.config.spec import (
    ConversationSpec,
    DatasetSpec,
    EvaluatorSpec,
    Spec,
    StageSpec,
    TargetSpec,
)
from evalpipe.config.yaml_files import YamlFile
from evalpipe.core.dataset import Dataset
from evalpipe.core.errors import Stop, UsageError, at
from evalpipe.core.evaluator import Evaluator, evaluator
from evalpipe.core.fields import checked_params, fields_of, takes_any
from evalpipe.core.target import Target
from evalpipe.core.template import Template
from evalpipe.core.values import digest
from evalpipe.data import datasets
from evalpipe.data.readers.files import FILE_KEYS, FileOptions
from evalpipe.data.readers.reading import Reading
from evalpipe.data.readers.sources import matching, read_data, read_files
from evalpipe.data.selection import select
from evalpipe.engine.command import Command
from evalpipe.engine.environment import variables
from evalpipe.engine.pipeline import TARGET, Pipeline, unimported
from evalpipe.evaluators.registry import make_builtin
from evalpipe.llm.model import Model
from evalpipe.llm.session import JUDGE, Session
from evalpipe.llm.settings import ModelSettings
from evalpipe.results.store import find_run
from evalpipe.targets.chat_template import Part, parts_of, with_earlier_turns
from evalpipe.targets.conversations.target import ConversationTarget
from evalpipe.targets.conversations.users import MAX_TURNS, USER, Simulator
from evalpipe.targets.http import http_target
from evalpipe.targets.prompt import prompt_target

_CUT_SHORT = "If the app builds an index as it loads, make sure that this is not left half built."


@dataclass
class Builder:
    """Builds pipelines. The runs of a sweep share a builder, so a common dataset is read once."""

    names: Names
    command: Command
    _datasets: dict[str, Dataset] = field(default_factory=dict)

    def pipeline(self, spec: Spec, session: Session | None = None, /, **stored: Any) -> Pipeline:
        """Importing the app is part of the run. A run that is built again keeps its `session`."""
        models = dict(spec.models)
        if spec.judge:
            models[JUDGE] = models.get(spec.judge) or ModelSettings(name=spec.judge)
        self._session = session or self.command.session(models, spec.execution)
        self._files: dict[str, list[Path]] = {}
        self._notes = list(stored.pop("notes", ()))
        self._unimported: set[str] = set()
        is_called = spec.target is not None and not spec.dataset.run
        env = spec.target.env if spec.target and is_called else {}
        self.command.use_environment(env, _package_of(spec.target))
        with variables(env):
            target = None
            if spec.target and is_called:
                with at("target", subject="the target"):
                    target = self._target(spec, spec.target)
                target = self._in_conversation(target, spec.target, spec.conversation)
            elif spec.conversation and not spec.target:
                message = "`conversation` needs a `target` to talk to. Recorded ones need neither."
                raise UsageError(message, ("conversation",))
            elif spec.target:
                self._notes.append(
                    "scoring the outputs of an earlier run: the target is not called"
                )
            evaluators = []
            for name, entry in spec.evaluators.items():
                with at("evaluators", name, subject=f'evaluator "{name}"'):
                    evaluators.append(self._evaluator(name, entry))
            with at("dataset"):
                dataset = self._dataset(spec.dataset)
        if spec.dataset.trial and (target or spec.n_trials not in (1, dataset.trials)):
            setting = "a `target`" if target else "another `n_trials`"
            message = (
                f"`dataset.trial` loads trials that are recorded, so it can't go with {setting}."
            )
            raise UsageError(message, ("dataset", "trial"))
        return Pipeline(
            spec.name,
            dataset,
            target,
            evaluators,
            self._session,
            spec.n_trials,
            spec.model,
            spec.group_by,
            spec.gates,
            self._baseline(spec.baseline),
            spec.execution,
            notes=self._notes,
            files=self._files,
            **stored,
        )

    @property
    def outputs(self) -> Path:
        return self.command.options.outputs

    @contextmanager
    def _user_code(self, stage: str) -> Iterator[None]:
        """Raises Stop if a request was refused inside, whatever the user's code made of that."""
        try:
            with self.command.importing(self._session, stage):
                yield
        except UsageError:
            if not self._session.stopped:
                raise
        if self._session.stopped:
            reason = self._session.stopped
            raise Stop(f"the run stopped while the app was loading: {reason}. {_CUT_SHORT}")

    def _function(self, stage: str, reference: Any) -> Any:
        module = reference.rpartition(":")[0] if isinstance(reference, str) else ""
        if module in self._unimported:
            return unimported
        try:
            with self._user_code(stage):
                return self.names.function(reference)
        except Stop:
            if not self.command.options.dry_run:
                raise
        self._session.switch.reason = None
        self._unimported.add(module)
        self._notes.append(
            f"importing {module} makes a model request that has no stored reply. `plan` sends "
            "none, so the import was cut short and its functions are not checked. " + _CUT_SHORT
        )
        return unimported

    def _baseline(self, name: str | None) -> Path | None:
        """Whether it must exist depends on the gates, which is the planner's concern."""
        if name and any((folder / name).exists() for folder in self.names.folders):
            with at("baseline"):
                return self.names.pattern(name)
        return Path(name) if name else None

    def _dataset(self, spec: DatasetSpec) -> Dataset:
        # A DataFrame's repr leaves out most of its rows.
        key = digest(str(id(spec.rows)) if hasattr(spec.rows, "columns") else repr(spec))
        if key not in self._datasets:
            reading, source, trials = self._read(spec)
            if source.get("id_column") and spec.id is None:
                spec = spec.model_copy(update={"id": source["id_column"]})
            self._datasets[key] = select(reading, spec, source, trials)
        return self._datasets[key]

    def _read(self, spec: DatasetSpec) -> tuple[Reading, dict[str, Any], int]:
        """The rows, what to store about their source, and how many trials each row has."""
        if spec.path is not None:
            with at("path"):
                paths = matching(self.names.pattern(spec.path))
            source: dict[str, Any] = {"path": spec.path, "files": list(map(relative, paths))}
            options = FileOptions(**{key: getattr(spec, key) for key in FILE_KEYS})
            return read_files(paths, options), source, 1
        if spec.name is not None:
            path = datasets.path_of(spec.name, spec.version, self.outputs)
            return read_files([path]), {"name": spec.name, "version": int(path.stem[1:])}, 1
        if spec.run is not None:
            with at("run"):
                run = find_run(spec.run, self.outputs, sure=True)
            summary = run.summary
            has_target = "target" in summary["stages"] or summary["dataset"].get("has_target")
            source = {
                "run": run.id,
                "has_target": bool(has_target),
                "id_column": summary["id_column"],
            }
            if has_target:
                source["target_cost"] = run.target_cost
            reading = Reading()
            reading.add(f"run {run.id}, line ", run.reader("rows").batches())
            return reading, source, run.n_trials
        if spec.loader is None:
            with at("rows"):
                return read_data(spec.rows), {}, 1
        with at("loader", subject="the loader"), self._user_code("load"):
            load = self.names.function(spec.loader)
            params = checked_params(fields_of(load), spec.params, takes_any(load))
            try:
                return read_data(load(**params)), {"loader": str(spec.loader)}, 1
            except Exception as error:
                raise UsageError(f"failed: {described(error)}") from None

    def _target(self, whole: Spec, spec: TargetSpec) -> Target:
        options = self._options("target", spec)
        options |= {"concurrency": spec.concurrency, "rpm": spec.rpm}
        if spec.http:
            return http_target(spec.http.model_dump(), whole.conversation is not None, **options)
        if spec.run_fn is not None:
            with at("run_fn"):
                fn = self._function(TARGET, spec.run_fn)
            return Target.of(fn, env=spec.env, **options)
        if not whole.model:
            raise UsageError(
                "has a prompt, but the spec has no `model` to send it to.", ("prompt",)
            )
        parts = self._messages(whole, spec)
        if whole.conversation or spec.environment:
            parts = with_earlier_turns(parts)
        tools = self._text(TARGET, spec.tools, "tools")
        schema = self._text(TARGET, spec.reply_schema, "schema")
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if not isinstance(schema, dict | None):
            raise UsageError("needs a JSON Schema, or {file: ...}, as its `schema`.", ("schema",))
        return prompt_target(parts, whole.model, tools, schema, **options)

    def _messages(self, whole: Spec, spec: TargetSpec) -> list[Part]:
        """An image's path starts from the spec's folder, the current one or the dataset's."""
        if spec.messages is None:
            roles = (("system", "system"), ("user", "prompt"))
            texts = {role: self._text(TARGET, getattr(spec, key), key) for role, key in roles}
            return parts_of([{role: text} for role, text in texts.items() if text], ())
        folders = tuple(self.names.folders)
        if whole.dataset.path:
            folders += tuple(folder / Path(whole.dataset.path).parent for folder in folders)
        messages = rewritten(spec.messages, lambda _, value: self._text(TARGET, value, "messages"))
        return parts_of(messages, folders)

    def _in_conversation(
        self, agent: Target, spec: TargetSpec, conversation: ConversationSpec | None
    ) -> Target:
        """With an environment and no `conversation`, the row's input is the only turn."""
        if conversation is None and spec.environment is None:
            return agent
        conversation = conversation or ConversationSpec(turns="input")
        environment = simulator = None
        if spec.environment is not None:
            with at("target", "environment", subject="the environment"):
                environment = self._function(TARGET, spec.environment)
        if conversation.user is not None:
            with at("conversation", subject="the conversation"):
                text = self._text(TARGET, conversation.user, "user")
                model = Model.of(conversation.model or JUDGE)
            simulator = Simulator(Template(text), model, self.command.options.freshness(USER))
        return ConversationTarget.around(
            agent,
            script=conversation.turns,
            simulator=simulator,
            max_turns=conversation.max_turns or (MAX_TURNS if simulator else None),
            environment=environment,
        )

    def _evaluator(self, name: str, spec: EvaluatorSpec) -> Evaluator:
        given: dict[str, Any] = self._options(name, spec) | {"name": name}
        given |= {key: getattr(spec, key) for key in ("scope", "each", "direction", "bounds")}
        with at("aggregate"):
            given["aggregate"] = spec.aggregate and [
                self._statistic(name, each) for each in spec.aggregate
            ]
        with at("reduce"):
            given["reduce"] = self._statistic(name, spec.reduce)
        options = {key: value for key, value in given.items() if value not in (None, {}, ())}
        use = name if spec.use is None else spec.use
        if not isinstance(use, str) or ":" in use:
            with at("use"):
                fn = self._function(name, use)
            inputs = options.pop("inputs", {})
            return evaluator(fn, **options).bind(inputs)
        params = options.pop("params", {})
        if isinstance(params.get("completion_function"), str):
            with at("params", "completion_function"):
                params["completion_function"] = self._function(name, params["completion_function"])
        made = make_builtin(use, params)
        if (scope := options.pop("scope", made.scope)) != made.scope:
            if not (made.for_lists and scope == made.for_lists.scope):
                raise UsageError(f"is a built-in, whose scope is {made.scope}.", ("scope",))
            made = replace(
                made.for_lists, builtin=made.builtin, settings=made.settings, reads=made.reads
            )
        return made.with_options(**options)

    def _options(self, stage: str, spec: StageSpec) -> dict[str, Any]:
        """What targets and evaluators have in common."""
        inputs = dict(spec.inputs)
        for name, source in spec.inputs.items():
            if isinstance(source, dict):
                with at("inputs", name):
                    inputs[name] = self._function(stage, source["fn"])
        globs = []
        for pattern in spec.depends_on:
            with at("depends_on", subject="has a bad depends_on."):
                found = self.names.pattern(pattern)
            globs.append(glob.escape(str(found)) if found.exists() else str(found))
        params = {
            name: self._text(stage, value, "params", name) for name, value in spec.params.items()
        }
        return {
            "inputs": inputs,
            "params": params,
            "version": spec.version,
            "depends_on": tuple(globs),
        }

    def _text(self, stage: str, value: Any, *key: str) -> Any:
        """The content of `{file: ...}`, where a prompt, tools or a schema are due."""
        is_file = isinstance(value, dict) and list(value) == ["file"]
        is_data = key[-1] == "schema" or key == ("tools",)
        if not is_file or not (is_data or is_prompt(key[-1:]) or key in (("messages",), ("user",))):
            return value
        with at(*key, subject=f"has a bad {key[-1]}."):
            path, text = self.names.text(str(value["file"]))
        self._files.setdefault(stage, []).append(path)
        return YamlFile.read(path).value if is_data else text

    def _statistic(self, stage: str, name: Any) -> Any:
        return self._function(stage, name) if isinstance(name, str) and ":" in name else name


def _package_of(target: TargetSpec | None) -> str | None:
    """The top-level package of a `run_fn` that is named by text, which may be an installed one."""
    if target is None or not isinstance(target.run_fn, str):
        return None
    return re.split(r"[.:]", target.run_fn)[0]

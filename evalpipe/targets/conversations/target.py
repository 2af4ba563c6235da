"""A target whose one call is a whole conversation, and where its inputs come from."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from evalpipe.core.columns import candidates
from evalpipe.core.errors import UsageError, at
from evalpipe.core.fields import Field, fields_of, is_async
from evalpipe.core.loop import without_loop
from evalpipe.core.mapping import Binding, bind
from evalpipe.core.paths import RowPath
from evalpipe.core.target import Target
from evalpipe.llm.model import Model
from evalpipe.targets.conversations import environment as environments
from evalpipe.targets.conversations.dialogue import Dialogue
from evalpipe.targets.conversations.users import Simulator, read_script

OF_THE_TURN = ("input", "messages", "session", "environment")
"""What each turn offers the agent, beside the row's columns."""

_SCRIPT = "(turns)"
_FOR_USER = "(user) "
_FOR_ENVIRONMENT = "(environment) "
"""These open the names of the inputs that are not the agent's."""


@dataclass(frozen=True, kw_only=True)
class ConversationTarget(Target):
    """A target that answers a user one turn at a time. Its function is the agent.

    The user is the `simulator`, or else the list of messages in the column `script`.
    """

    script: str | None
    simulator: Simulator | None
    max_turns: int | None
    environment: Callable[..., Any] | None
    turn_inputs: Mapping[str, RowPath] = field(default_factory=dict)
    """The agent's arguments that change with the turn, each with its path into `OF_THE_TURN`."""

    @classmethod
    def around(cls, agent: Target, **own: Any) -> "ConversationTarget":
        kept = {
            name: getattr(agent, name) for name in Target.__dataclass_fields__ if name != "scope"
        }
        kept["checks"] = {**agent.checks, _SCRIPT: read_script}
        return cls(**kept, **own)

    @property
    def runs_user_code(self) -> bool:
        return self.kind == "run_fn" or self.environment is not None

    @property
    def is_async(self) -> bool:
        """A plain environment beside a prompt or a service gets a thread, since it may block."""
        if self.environment is None:
            return is_async(self.fn)
        is_async_agent = self.kind == "run_fn" and is_async(self.fn)
        return is_async_agent or environments.is_async_factory(self.environment)

    @property
    def parts(self) -> list[str]:
        """The keys of its output that have a value."""
        always = ["messages", "reply", "tool_calls", "turns", "ended"]
        return [*always, "state"] if self.environment else always

    @property
    def all_models(self) -> tuple[Model, ...]:
        return (*self.models, self.simulator.model) if self.simulator else self.models

    def for_rows(self, columns: Collection[str]) -> "ConversationTarget":
        sources = self._agents_binding(columns).sources
        paths = {name: path for name, path in sources.items() if isinstance(path, RowPath)}
        of_turn = {name: path for name, path in paths.items() if path.column in OF_THE_TURN}
        read = {path.column for path in of_turn.values()}
        if not read & {"input", "messages"}:
            raise UsageError(
                "is never given what the user says. Have it ask for `input` or `messages`, or "
                "map one of its own inputs: inputs: {NAME: input}."
            )
        if "environment" in read and not self.environment:
            raise UsageError('asks for "environment", but `target.environment` is not set.')
        return replace(self, turn_inputs=of_turn)

    def binding(self, columns: Collection[str]) -> Binding:
        """The inputs that a row gives once: to the agent, the user and the environment."""
        agent = self._agents_binding(columns)
        agent = agent.only([name for name in agent.sources if name not in self.turn_inputs])
        others = {}
        if self.script:
            with at(subject="takes the user's turns from the rows, and"):
                others[_SCRIPT] = bind([Field("")], {"": self.script}, columns)
        if self.simulator:
            with at(subject="has a simulated user that"):
                self.simulator.template.check_against(columns)
                if candidates(text := self.simulator.template.text.strip(), columns):
                    raise UsageError(f'is only told "{text}". For that column, write "{{{text}}}".')
                variables = map(Field, self.simulator.template.variables)
                others[_FOR_USER] = bind(list(variables), {}, columns)
        if self.environment:
            with at("environment", subject="has an environment that"):
                others[_FOR_ENVIRONMENT] = bind(self._environments_fields(columns), {}, columns)
        fields = dict(agent.fields)
        sources = dict(agent.sources)
        for prefix, binding in others.items():
            fields |= {prefix + name: each for name, each in binding.fields.items()}
            sources |= {prefix + name: each for name, each in binding.sources.items()}
        return Binding(fields, sources, agent.usual)

    def invoke(self, arguments: dict[str, Any]) -> Any:
        """Hold the conversation."""

        def under(prefix: str) -> dict[str, Any]:
            own = (name for name in arguments if name.startswith(prefix))
            return {name.removeprefix(prefix): arguments[name] for name in own}

        dialogue = Dialogue(self, {name: v for name, v in arguments.items() if name[0] != "("})
        script = read_script(arguments[_SCRIPT]) if self.script else []
        holding = dialogue.hold(script, under(_FOR_USER), under(_FOR_ENVIRONMENT))
        return holding if self.is_async else without_loop(holding)

    def call_agent(self, arguments: dict[str, Any]) -> Any:
        return super().invoke(arguments)

    def _agents_binding(self, columns: Collection[str]) -> Binding:
        offered = [*OF_THE_TURN, *(name for name in columns if name not in OF_THE_TURN)]
        names = [each.name for each in self.fields if each.name not in (*self.params, *self.inputs)]
        inputs = {name: name for name in names if name in OF_THE_TURN} | dict(self.inputs)
        if "environment" in inputs and not self.environment:
            optional = [each.name for each in self.fields if not each.required]
            inputs = {k: v for k, v in inputs.items() if k != "environment" or k not in optional}
        unmet = [
            each.name
            for each in self.fields
            if each.required and each.name in names and not candidates(each.name, offered)
        ]
        if self.kind == "run_fn" and len(unmet) == 1 and not {"input", "messages"} & inputs.keys():
            inputs[unmet[0]] = "input"
        return Target.binding(replace(self, inputs=inputs), offered)

    def _environments_fields(self, columns: Collection[str]) -> list[Field]:
        assert self.environment
        return [
            each
            for each in fields_of(self.environment)
            if each.name != "session" and (each.required or each.name in columns)
        ]

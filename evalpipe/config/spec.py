"""The keys of a spec. In Python, a function may stand wherever module:function does."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from evalpipe.core.evaluator import Scope
from evalpipe.core.score import Direction
from evalpipe.core.settings import Strict
from evalpipe.core.values import dumps
from evalpipe.data.readers.files import FILE_KEYS
from evalpipe.data.selection import Selection
from evalpipe.engine.pipeline import ExecutionSettings
from evalpipe.llm.settings import ModelSettings
from evalpipe.results.gates import Gate

DATASET_SOURCES = ("path", "rows", "loader", "name", "run")
TARGET_KINDS = ("run_fn", "prompt", "messages", "http")


def _text_or(key: str | None) -> Any:
    """The type of a text, a function, or if `key` is given a mapping of just that key."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and list(value) == [key] and isinstance(value[key], str):
            return value
        if isinstance(value, dict) and None in value.values():
            raise ValueError("should be in quotes, since it starts with {")
        if not isinstance(value, str) and not callable(getattr(value, "invoke", value)):
            raise ValueError("should be a text" + (f", or {{{key}: ...}}" if key else ""))
        return value

    text = {"type": "string"}
    mapping = {"type": "object", "properties": {key: text}, "required": [key]}
    return AfterValidator(check), WithJsonSchema({"anyOf": [text, mapping]} if key else text)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_variable(value: Any) -> Any:
    """A list or a mapping becomes JSON, as pydantic-settings reads them."""
    return value if isinstance(value, str | None) else dumps(value).decode()


def _exactly_one(spec: Strict, keys: tuple[str, ...]) -> None:
    given = [key for key in keys if getattr(spec, key) is not None]
    if len(given) != 1:
        found = f", and has {' and '.join(given)}" if given else ""
        raise ValueError(f"needs exactly one of {', '.join(keys)}{found}")


Function = Annotated[Any, *_text_or(None)]
Source = Annotated[Any, *_text_or("fn")]
Prompt = Annotated[Any, *_text_or("file")]
Variable = Annotated[str | None, BeforeValidator(_as_variable), WithJsonSchema({})]
Texts = Annotated[list[str], BeforeValidator(_listed)]


class DatasetSpec(Selection):
    """The rows: one source, and which of them to use."""

    path: str | None = Field(default=None, description="A file, or a glob of files.")
    rows: Any = Field(default=None, description="The rows themselves, as a list.")
    loader: Function | None = Field(default=None, description="A module:function that gives rows.")
    params: dict[str, Any] = Field(default={}, description="Arguments of the loader.")
    name: str | None = Field(default=None, description="A stored dataset.")
    version: int | None = Field(
        default=None, ge=1, description="The stored dataset's version. Default: the latest."
    )
    run: Annotated[Any, WithJsonSchema({"type": "string"})] = Field(
        default=None, description="An earlier run, whose outputs are scored."
    )
    sheet: str | None = Field(default=None, description="Which sheet of a workbook to read.")
    encoding: str | None = Field(
        default=None, description="A text file's encoding. Default: UTF-8."
    )
    columns: Texts | None = Field(
        default=None, description="Column names, for a table with no header."
    )
    header: bool = Field(default=False, description="Take the first line for the header.")
    records: str | None = Field(default=None, description="The path to a JSON document's rows.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        _exactly_one(self, DATASET_SOURCES)
        owners = {"params": "loader", "version": "name"} | dict.fromkeys(FILE_KEYS, "path")
        for key, source in owners.items():
            if getattr(self, key) and getattr(self, source) is None:
                raise ValueError(f"has `{key}`, which goes with `{source}`")
        if self.header and self.columns:
            raise ValueError("has both `header` and `columns`, which is for a table with no header")
        return self


class StreamSpec(Strict):
    """A reply that comes as server-sent events, or as lines of JSON."""

    text: str | None = Field(description="A path in each event. null: the event's data as it is.")
    done: str | None = Field(
        default=None, description="The data or name of the event that ends it."
    )


class HttpSpec(Strict):
    """A service. The url, the headers and every text in the body are templates."""

    url: str
    method: str = "POST"
    headers: dict[str, str] = {}
    body: Any = Field(default=None, description='Sent as JSON. Default: {"input": "{input}"}.')
    output: str | None = Field(default=None, description="A path in the reply. Default: all of it.")
    stream: StreamSpec | None = None

    @model_validator(mode="after")
    def _reads_one_way(self) -> Self:
        if self.stream and self.output:
            raise ValueError("has both `stream` and `output`. A stream's output is its text")
        return self


class StageSpec(Strict):
    """The keys that the target and the evaluators have in common."""

    inputs: dict[str, Source] = Field(
        default={}, description="An argument: a column, a JSONPath or {fn: module:function}."
    )
    params: dict[str, Any] = Field(
        default={}, description="Arguments that are the same for all rows."
    )
    version: str | None = Field(
        default=None, description="For slow work: reuses whole results until it changes."
    )
    depends_on: Texts = Field(default=[], description="Globs of files that bear on the results.")


class TargetSpec(StageSpec):
    """The system under test. Its result is the row's `output`."""

    run_fn: Function | None = Field(default=None, description="module:function, sync or async.")
    prompt: Prompt | None = Field(default=None, description="A template that is sent to `model`.")
    system: Prompt | None = Field(default=None, description="The system message of that prompt.")
    messages: Annotated[list[Any], Field(min_length=1)] | None = Field(
        default=None, description='In place of a prompt: messages with roles, and "{history}".'
    )
    tools: Any = Field(default=None, description='A list of tools, {file: ...} or "{column}".')
    reply_schema: Any = Field(default=None, alias="schema", description="The reply's JSON Schema.")
    http: HttpSpec | None = None
    environment: Function | None = Field(
        default=None, description="module:function, a context manager for each row and trial."
    )
    concurrency: int | None = Field(default=None, ge=1, description="Calls at once.")
    rpm: float | None = Field(default=None, gt=0, description="Calls a minute.")
    env: dict[str, Variable] = Field(
        default={}, description="Variables that are set before the app is imported."
    )

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        _exactly_one(self, TARGET_KINDS)
        if self.system is not None and self.prompt is None:
            raise ValueError("has `system`, which goes with `prompt`")
        for key, value in (("tools", self.tools), ("schema", self.reply_schema)):
            if value is not None and self.prompt is None and self.messages is None:
                raise ValueError(f"has `{key}`, which goes with `prompt` or `messages`")
        if self.env and self.run_fn is None:
            raise ValueError("has `env`, which goes with `run_fn`")
        for name in self.env:
            if not name or "=" in name or "\0" in name:
                raise ValueError(f'has "{name}" in `env`, which is no name for a variable')
        return self


class ConversationSpec(Strict):
    """The user whom the target talks to: a simulated one, or a script."""

    user: Prompt | None = Field(default=None, description="A template that says who the user is.")
    turns: str | None = Field(default=None, description="The column of the user's messages.")
    model: Annotated[Any, WithJsonSchema({"type": ["string", "object", "null"]})] = Field(
        default=None, description="The model that plays the user. Default: the judge."
    )
    max_turns: int | None = Field(default=None, ge=1, description="Default: 20, or the script's.")

    @model_validator(mode="after")
    def _has_one_user(self) -> Self:
        _exactly_one(self, ("user", "turns"))
        if self.model is not None and self.user is None:
            raise ValueError("has `model`, which goes with `user`")
        return self


class EvaluatorSpec(StageSpec):
    """A built-in, or a function of your own."""

    use: Function | None = Field(
        default=None, description="A built-in or module:function. Default: the evaluator's name."
    )
    scope: Scope | None = Field(default=None, description="What your own function is given.")
    each: Literal["turn"] | None = Field(
        default=None, description="Score every reply of a conversation, and average."
    )
    direction: Direction | None = None
    bounds: tuple[float, float] | None = Field(
        default=None, description="Lowest and highest score."
    )
    aggregate: Annotated[list[Function], BeforeValidator(_listed), Field(min_length=1)] | None = (
        Field(
            default=None,
            description="Over rows: mean, median, pNN, min, max, sum, std, module:function.",
        )
    )
    reduce: Function | None = Field(
        default=None, description="Over trials: mean, median, min, max, majority, pass@k, pass^k."
    )


class Spec(Strict):
    """An evaluation."""

    name: str = Field(default="evaluation", description="Default: the file's stem.")
    dataset: DatasetSpec
    model: str | None = Field(
        default=None, description="Under test: a litellm name or a key of `models`."
    )
    judge: str | None = Field(default=None, description="The default model of LLM evaluators.")
    models: dict[str, ModelSettings] = {}
    target: TargetSpec | None = None
    conversation: ConversationSpec | None = None
    n_trials: int = Field(default=1, ge=1, le=10_000, description="Times that each row is run.")
    evaluators: dict[str, EvaluatorSpec]
    group_by: Texts = Field(default=[], description="Columns to give every metric per slice of.")
    gates: dict[str, Gate] = {}
    baseline: str | None = Field(default=None, description="A file from `evalpipe baseline`.")
    execution: ExecutionSettings = Field(default_factory=ExecutionSettings)
    vars: dict[str, Any] = Field(default={}, description="Free values, for ${vars.x}.")

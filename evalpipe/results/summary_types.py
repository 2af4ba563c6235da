"""The shape of a run's summary, which is summary.json and what `--json` prints for the run."""

from typing import Any, NotRequired, TypedDict


class RequestCounts(TypedDict):
    """How many model requests were sent, and how many replayed."""

    sent: int
    replayed: int


class StageSummary(TypedDict):
    """One stage's counts and cost. Runs of release 0.1 lack what is not required."""

    computed: int
    reused: int
    errors: int
    fallbacks: NotRequired[int]
    cut_off: NotRequired[int]
    refused: NotRequired[int]
    requests: NotRequired[RequestCounts]
    input_tokens: int
    output_tokens: int
    tokens: int
    cost: float | None
    spent: float | None
    latency: float | None
    live: NotRequired[str]


class Timings(TypedDict):
    """The evaluators of the target's time, and the rows of a turn if it was measured in turns."""

    evaluators: list[str]
    rows_a_turn: int | None


class Conversations(TypedDict):
    """How many of a run's conversations ended in each way, and their mean number of turns."""

    ended: dict[str, int]
    turns: float | None


class ErrorCause(TypedDict):
    """One cause of errors in a stage, with an example."""

    stage: str
    count: int
    row_id: str
    error: str


class RunFacts(TypedDict):
    """The part of a summary that the engine knows, as opposed to what comes from the scores."""

    overrides: dict[str, Any]
    stages: dict[str, StageSummary]
    requests: NotRequired[RequestCounts]
    timings: NotRequired[Timings]
    conversations: NotRequired[Conversations]
    cost: float | None
    spent: float | None
    tokens: int
    seconds: float
    created: str
    dataset: dict[str, Any]
    notes: list[str]
    fallbacks: NotRequired[list[ErrorCause]]
    commit: NotRequired[str | None]
    dirty: NotRequired[bool | None]
    note: NotRequired[str | None]
    sweep: NotRequired[str]
    sequential: NotRequired[bool]
    stopped_early: NotRequired[bool]
    rows_in_dataset: NotRequired[int]
    calls_saved: NotRequired[int]


class RunSummary(RunFacts):
    """A whole summary. A metric's figures have a key for each of its aggregates."""

    format: int
    id: str
    path: str | None
    name: str
    evalpipe: str
    rows: int
    n_trials: int
    metrics: dict[str, dict[str, Any]]
    slices: dict[str, dict[str, Any]]
    gates: list[dict[str, Any]]
    incomplete: str | None
    stopped: NotRequired[bool]
    error_rate: float
    max_error_rate: NotRequired[float]
    errors: list[ErrorCause]
    more_errors: NotRequired[dict[str, int]]
    """How many further causes there are, and how many errors those have."""
    choices: NotRequired[dict[str, dict[str, float | None]]]
    """For each judge that picks a label, all its labels with their scores."""
    definitions: dict[str, dict[str, Any]]
    reducers: NotRequired[dict[str, str]]
    columns: list[str]
    id_column: str | None
    fields: dict[str, str]

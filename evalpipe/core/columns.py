"""Finds the column that a name means."""

from collections.abc import Collection

from evalpipe.core.errors import UsageError

OTHER_NAMES = {
    "input": ("question", "query", "user_input"),
    "output": ("answer", "response", "actual_output"),
    "expected": ("ground_truth", "groundtruth", "reference", "expected_output"),
    "context": ("contexts", "retrieved_contexts"),
}

TARGET_COLUMNS = (
    "output",
    "target_error",
    "target_traceback",
    "target_reasoning",
    "target_finish_reason",
    "target_fallback",
    "target_started",
    "target_messages",
    "target_latency",
    "target_first_token",
    "target_tokens",
    "target_cost",
    "trace_id",
    "trace",
)
"""What a target adds to each row."""

TIMINGS = ("target_latency", "target_first_token")

MISSING_TRIAL = "trial_missing"
"""The column that marks a sample which only stands in for a trial that was not recorded."""


def folded(name: str) -> str:
    """A header as it is compared: without case or outer spaces, and with `_` between words."""
    return "_".join(name.casefold().split())


def candidates(name: str, columns: Collection[str]) -> list[str]:
    """The columns that could serve as `name`: itself, another spelling, or a well-known synonym."""
    if name in columns:
        return [name]
    wanted = folded(name)
    return [column for column in columns if folded(column) == wanted] or [
        column for column in columns if folded(column) in OTHER_NAMES.get(wanted, ())
    ]


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The one column that serves as `name`, or None. Several are an error."""
    found = candidates(name, columns)
    if len(found) > 1:
        listed = " or ".join(f'"{column}"' for column in found)
        raise UsageError(
            f'needs "{name}", which could be the column {listed}. '
            f"Say which with inputs: {{{name}: {found[0]}}}, or with dataset.rename."
        )
    return found[0] if found else None


def usual_fields(columns: Collection[str]) -> dict[str, str]:
    """The column that serves as each of input, output, expected and context, where one does."""
    found = {name: candidates(name, columns) for name in OTHER_NAMES}
    return {name: options[0] for name, options in found.items() if len(options) == 1}

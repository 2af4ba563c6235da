"""Find out whether a change made your LLM or RAG app better."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalpipe import datasets, traces
    from evalpipe.api import aevaluate, calibrate, compare, evaluate, load, run, run_spec
    from evalpipe.core.errors import RowError, UsageError
    from evalpipe.core.evaluator import Evaluator, evaluator
    from evalpipe.core.score import Score
    from evalpipe.evaluators.registry import builtin
    from evalpipe.llm.model import Model
    from evalpipe.results.run import Run
    from evalpipe.results.sweep import Sweep

__version__ = "0.1.0"
__all__ = [
    "Evaluator",
    "Model",
    "RowError",
    "Run",
    "Score",
    "Sweep",
    "UsageError",
    "aevaluate",
    "builtin",
    "calibrate",
    "compare",
    "datasets",
    "evaluate",
    "evaluator",
    "load",
    "run",
    "run_spec",
    "traces",
]  # fmt: skip

# Each name is imported on first use, so that `evalpipe --help` starts at once.
_MODULES = ("datasets", "traces")
_HOMES = {
    "Evaluator": "core.evaluator",
    "evaluator": "core.evaluator",
    "Model": "llm.model",
    "Run": "results.run",
    "RowError": "core.errors",
    "UsageError": "core.errors",
    "Score": "core.score",
    "Sweep": "results.sweep",
    "builtin": "evaluators.registry",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'evalpipe' has no attribute '{name}'")
    if name in _MODULES:
        return importlib.import_module(f"evalpipe.{name}")
    return getattr(importlib.import_module(f"evalpipe.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

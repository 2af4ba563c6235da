"""Stored datasets, and test sets that a model writes from documents. `evalpipe.datasets`."""

import builtins
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evalpipe.core.files import outputs_folder
from evalpipe.data.datasets import add, create, delete, get, info, list

__all__ = ["add", "create", "delete", "generate", "get", "info", "list"]


def generate(
    name: str,
    documents: str | Path | Sequence[str | Path],
    model: Any,
    rows: int = 100,
    kind: str | Sequence[str] = "question",
    *,
    seed: int = 0,
    max_cost: float | None = None,
    refresh: bool = False,
    tags: Sequence[str] = (),
    outputs: str | Path | None = None,
) -> dict[str, Any]:
    """Have a model write a test set from files, folders or globs, as the next version of `name`.

    `model` is a name, an `ep.Model` or the settings of one. `kind` is question, unanswerable or
    goal, or several of those. The result says how many rows were kept, and why others were dropped.
    """
    from evalpipe.engine.pipeline import Options
    from evalpipe.generate.writing import Order, write_test_set

    patterns = [documents] if isinstance(documents, str | Path) else documents
    kinds = [kind] if isinstance(kind, str) else kind
    tags = [tags] if isinstance(tags, str) else tags
    order = Order(patterns, model, rows, kinds, seed, max_cost)
    options = Options(
        outputs_folder(outputs), save=False, refresh=refresh, progress=sys.stderr.isatty()
    )
    early_notes: builtins.list[str] = []
    info = write_test_set(name, order, tags, options, early_notes.append)
    return info | {"notes": [*early_notes, *info["notes"]]}

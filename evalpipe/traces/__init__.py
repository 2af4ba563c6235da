"""Records a call's spans, and imports, stores and searches traces. `evalpipe.traces`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalpipe.traces.api import (
        events,
        get,
        import_file,
        link,
        list,
        pages,
        records,
        span,
        to_dataset,
    )

__all__ = ["events", "get", "import_file", "link", "list", "pages", "records", "span", "to_dataset"]


def __getattr__(name: str) -> Any:
    """The public names are loaded on first use, since a run needs only `recording`."""
    if name not in __all__:
        raise AttributeError(f"module 'evalpipe.traces' has no attribute '{name}'")
    return getattr(importlib.import_module("evalpipe.traces.api"), name)

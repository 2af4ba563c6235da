"""Gives an app that is imported again an empty in-memory Chroma store, as a new process would.

Chroma keeps one such store for the whole process. Without this, an app that fills it at import
would add to what its last import left there.
"""

import sys
from typing import Any

_IN_MEMORY = "ephemeral"
_from_before_the_app: Any = None


def forget_store(was_apps: bool) -> None:
    """`was_apps` says whether an app that uses Chroma was loaded. A store from before it stays.

    Clients that are open go on working with the old store.
    """
    global _from_before_the_app
    module = sys.modules.get("chromadb.api.shared_system_client")
    stores = getattr(getattr(module, "SharedSystemClient", None), "_identifier_to_system", {})
    if not was_apps:
        _from_before_the_app = stores.get(_IN_MEMORY)
    elif stores.get(_IN_MEMORY) is not _from_before_the_app:
        stores.pop(_IN_MEMORY, None)

"""The definitions of the tools that a model is offered."""

from typing import Any

from evalpipe.core.errors import RowError
from evalpipe.core.values import preview, unpacked

_NO_PARAMETERS = {"type": "object", "properties": {}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """In OpenAI's chat format, from that, from Anthropic's, or from bare definitions."""
    if not (items := unpacked(value)):
        return None
    if not isinstance(items, list):
        raise RowError(f"the tools should be a list, not {preview(repr(value))}")
    return [_tool(item, position) for position, item in enumerate(items, 1)]


def _tool(item: Any, position: int) -> dict[str, Any]:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"tool {position} has no name: {preview(item)}")
    own = {key: value for key, value in function.items() if key != "type" and value is not None}
    schemas = [own.pop(key) for key in ("parameters", "input_schema", "inputSchema") if key in own]
    for key in own.keys() - {"name", "description", "strict"}:
        raise RowError(f'tool {position} has the unknown key "{key}"')
    parameters = unpacked(schemas[0]) if schemas else _NO_PARAMETERS
    return {"type": "function", "function": own | {"parameters": parameters}}

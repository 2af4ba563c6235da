"""Which requests make the provider read something that is not in them, and so are always sent."""

import re
from collections.abc import Mapping
from typing import Any

_SEARCH_MODEL = re.compile(r"\b(search|sonar|online|compound|deep-research)\b|^perplexity/")
_REMOTE_FIELDS = frozenset(
    {
        *("previous_response_id", "conversation", "background", "container"),
        *("cachedContent", "cached_content", "promptVariables"),
        *("web_search_options", "search_parameters", "enable_search", "plugins"),
        *("mcp_servers", "data_sources"),
    }
)
_CONTENT_FIELDS = ("messages", "input", "contents", "content", "requests", "system")
_REMOTE_PARTS = frozenset({"file_id", "file_url", "file_uri", "fileUri", "s3Location"})
_MEDIA_PARTS = ("image_url", "video_url", "audio_url", "document_url")
_TOOL_DATA = ("input", "args", "arguments", "response", "json")
_LOCAL_TOOL = re.compile(
    r"function|custom|local_shell|apply_patch|(bash|text_editor|computer|memory)(_\w+)?"
)
_FUNCTION_KEYS = ("name", "function", "functionDeclarations", "function_declarations")


def reads_remotely(model: str, body: Mapping[str, Any]) -> bool:
    """Whether it searches, calls a remote tool, or names a URL, a file or something stored."""
    if _SEARCH_MODEL.search(model) or any(map(_is_set, map(body.get, _REMOTE_FIELDS))):
        return True
    if isinstance(body.get("prompt"), dict):  # a prompt stored with the provider
        return True
    tools = body.get("tools")
    if isinstance(tools, list) and not all(map(_is_local_tool, tools)):
        return True
    if isinstance(extra := body.get("extra_body"), dict) and reads_remotely("", extra):
        return True
    return any(_names_remote_content(body.get(field)) for field in _CONTENT_FIELDS)


def _is_set(value: Any) -> bool:
    return bool(value) or value == {}  # `web_search_options: {}` turns search on


def _is_local_tool(tool: Any) -> bool:
    if not isinstance(tool, dict):
        return False
    if kind := tool.get("type"):
        return bool(_LOCAL_TOOL.fullmatch(str(kind)))
    if "name" in tool:
        return True
    return all(key in _FUNCTION_KEYS or value is None for key, value in tool.items())


def _names_remote_content(content: Any) -> bool:
    if isinstance(content, list):
        return any(_names_remote_content(item) for item in content if isinstance(item, dict))
    if not isinstance(content, dict):
        return False
    if content.get("type") in ("url", "item_reference") or any(map(content.get, _REMOTE_PARTS)):
        return True
    for media in filter(None, map(content.get, _MEDIA_PARTS)):
        url = media.get("url") if isinstance(media, dict) else media
        if not str(url).startswith("data:"):
            return True
    return any(_names_remote_content(v) for key, v in content.items() if key not in _TOOL_DATA)

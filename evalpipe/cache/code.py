"""Reads compiled code: what it does apart from where it stands, and which names it uses."""

import ast
import dis
import importlib.util
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from evalpipe.core.values import digest

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_LAYOUT = ("NOP", "EXTENDED_ARG")


@dataclass
class Uses:
    """What a function and the functions inside it refer to."""

    steps: list[Any] = field(default_factory=list)
    """Its instructions, without line numbers or anything else that formatting changes."""
    chains: list[list[str]] = field(default_factory=list)
    """Each global that it reads, with the attributes that follow: `["os", "environ"]`."""
    imports: list[tuple[str, int, tuple[str, ...]]] = field(default_factory=list)
    """Each import inside it: the module, its level, and the names taken from it."""
    names: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    stores: bool = False
    """Whether it assigns to anything that outlives a call."""


def uses_of(code: CodeType, uses: Uses | None = None) -> Uses:
    uses = uses or Uses()
    uses.names.update(code.co_names)
    uses.steps.append([code.co_varnames, code.co_argcount, code.co_kwonlyargcount])
    every = list(dis.get_instructions(code))
    kept = [step for step in every if step.opname not in _LAYOUT]
    places, count = {}, 0
    for step in every:
        places[step.offset] = count
        count += step.opname not in _LAYOUT
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        uses.steps.append([places.get(at, count) for at in (entry.start, entry.end, entry.target)])
    chain: list[str] | None = None
    for number, step in enumerate(kept):
        name, argument = step.opname, step.argval
        if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            uses.chains.append(chain := [argument])
        elif name in ("LOAD_ATTR", "LOAD_METHOD") and chain:
            chain.append(argument)
        else:
            chain = None
        if name == "IMPORT_NAME":
            uses.imports.append((argument, kept[number - 2].argval, kept[number - 1].argval or ()))
        uses.stores |= name in ("STORE_GLOBAL", "STORE_ATTR")
        if step.opcode in dis.hasconst and step.arg is not None:
            argument = _constant(code.co_consts[step.arg], uses)
        uses.steps.append([name, places[argument] if step.opcode in _JUMPS else repr(argument)])
    return uses


def _constant(value: Any, uses: Uses) -> Any:
    if isinstance(value, CodeType):
        uses_of(value, uses)
        return value.co_name
    if isinstance(value, str):
        uses.texts.add(value)
    if isinstance(value, tuple):
        return [_constant(item, uses) for item in value]
    if isinstance(value, frozenset):
        return sorted(repr(_constant(item, uses)) for item in value)
    return value


def shape(node: Any) -> Any:
    """A syntax tree as plain values that are the same under every version of Python."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        parts = [[name, shape(part)] for name, part in ast.iter_fields(node) if part]
        return [type(node).__name__, *parts]
    return [shape(item) for item in node] if isinstance(node, list) else node


def source_digest(code: CodeType) -> str | None:
    """A hash of a function's source without comments or formatting, if that can be found."""
    try:
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except (OSError, SyntaxError, TypeError, ValueError):
        return None
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    return digest(shape([node.args, node.body]))


def imported_names(tree: ast.Module, package: str | None) -> Iterator[str]:
    """The modules that a module's top level may import."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def setup_statements(tree: ast.Module, with_assignments: bool) -> Iterator[ast.stmt]:
    """What a module does when imported, other than define things. Its `__main__` block is not."""
    skips = not with_assignments
    for node in tree.body:
        defines = (
            ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom
        )
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        is_main = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
        assigns = isinstance(node, ast.Assign | ast.AnnAssign)
        names_only = assigns and not any(
            isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store)
            for part in ast.walk(node)
        )
        if not (isinstance(node, defines) or is_text or is_main or (names_only and skips)):
            yield node

"""The commands for starting out: init, evaluators and schema."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from evalpipe.cli.output import Json, note, print_json, report

_COMMON = {
    "configs/schema.json": "configs/schema.json",
    "datasets/README.md": "datasets/README.md",
    ".gitignore": "examples/gitignore",
}
_RAG = {
    "configs/rag.yaml": "configs/rag.yaml",
    "configs/rag_judged.yaml": "configs/rag_judged.yaml",
    "datasets/help_centre.jsonl": "datasets/help_centre.jsonl",
    "datasets/support.jsonl": "datasets/support.jsonl",
    "examples/rag.py": "examples/rag.py",
    "Makefile": "examples/eval.mk",
}
_AGENT = {
    "configs/shop.yaml": "configs/shop.yaml",
    "configs/shop_simulated.yaml": "configs/shop_simulated.yaml",
    "datasets/shop_tasks.jsonl": "datasets/shop_tasks.jsonl",
    "examples/shop.py": "examples/shop.py",
    "examples/shop_tools.yaml": "examples/shop_tools.yaml",
    "Makefile": "examples/eval.mk",
}
"""A new project's files, each with its source in the repository."""


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path(),
    agent: Annotated[
        bool, typer.Option("--agent", help="A shop's agent, and not a RAG app.")
    ] = False,
    json: Json = False,
) -> None:
    """Lay out an example project that runs at once. Nothing is overwritten."""
    package = Path(__file__).parent.parent
    source = package / "starter" if (package / "starter").is_dir() else package.parent
    files = (_AGENT if agent else _RAG) | _COMMON
    kept = [name for name in files if (folder / name).exists() or (folder / name).is_symlink()]
    created = [name for name in files if name not in kept]
    for name in created:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / files[name], folder / name)
    if agent and "Makefile" in created:
        makefile = folder / "Makefile"
        text = makefile.read_text("utf-8").replace("rag.yaml", "shop.yaml")
        makefile.write_text(text.replace("sentences=1,2,3", "memory=1,5"))
    for name in kept:
        note(f"{folder / name} is there already, and was left as it is")
    steps = f"evalpipe run configs/{'shop' if agent else 'rag'}.yaml"
    if folder != Path():
        steps = f"cd {shlex.quote(str(folder))} && {steps}"
    listed = "".join(f"created {folder / name}\n" for name in created)
    report({"created": created, "kept": kept}, json, f"{listed}\nNext: {steps}")


def evaluators(
    name: Annotated[str | None, typer.Argument(help="Show all about this one.")] = None,
    json: Json = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the reference page.")] = False,
) -> None:
    """List the built-in evaluators, or describe one."""
    from evalpipe.cli.tables import line, table
    from evalpipe.evaluators import reference

    entries = [reference.entry(name)] if name else reference.entries()
    if json or markdown:
        report(entries[0] if name else entries, json, reference.page(entries))
    elif not name:
        rows = (
            [
                each["name"] + (" ↓" if each["direction"] == "minimize" else ""),
                *reference.in_short(each),
            ]
            for each in entries
        )
        table(["name", "inputs", "params"], rows)
        line()
        line(("? optional · ↓ lower is better · more: evalpipe evaluators NAME", "dim"))
    else:
        (each,) = entries
        line(
            (each["name"], "bold"),
            f"  {each['kind']} · {each['direction']} · scope {each['scope']}",
        )
        line(f"\n{each['description']}\n")
        line(("inputs  ", "dim"), reference.in_short(each)[0])
        params = (
            [p["name"], p["type"], "required" if p["required"] else p["shown"]]
            for p in each["params"]
        )
        table(["param", "type", "default"], params)
        if each["prompt"]:
            line(("\nprompt\n", "dim"), each["prompt"])


def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from evalpipe.config.forms import json_schema

    print_json(json_schema())

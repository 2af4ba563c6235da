"""The commands that show and prune the cache."""

from typing import Annotated, Any

import typer

from evalpipe.cli.output import Json, Outputs, report


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"


def cache_info(json: Json = False, outputs: Outputs = None) -> None:
    """Show how many replies and results the cache holds."""
    from evalpipe.cache.maintenance import info
    from evalpipe.cli.tables import table
    from evalpipe.core.files import outputs_folder

    found = info(outputs_folder(outputs))
    damage = f", and {found['damaged']} damaged files" if found["damaged"] else ""
    held = f"{found['replies']:,} replies and {found['results']:,} results"
    report(found, json, f"{found['path']}: {held} in {_size(found['bytes'])}{damage}")
    for owner, kind in (("model", "replies"), ("stage", "results")):
        rows = [[e[owner], f"{e[kind]:,}", _size(e["bytes"])] for e in found[f"{owner}s"]]
        if rows and not json:
            table([owner, kind, "size"], rows, right=[1, 2])


def cache_prune(
    older_than: Annotated[
        float, typer.Option(metavar="DAYS", min=0, help="Remove what is unused for this long.")
    ] = 30,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove every reply and result.")
    ] = False,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Remove old and damaged replies and results. Runs and datasets are not touched."""
    from evalpipe.cache.maintenance import prune
    from evalpipe.core.files import outputs_folder

    found = prune(outputs_folder(outputs), 0 if everything else older_than)
    removed = f"the replies of {found['models']} models and the results of {found['stages']} stages"
    report(found, json, f"Removed {removed}, and freed {_size(found['bytes'])}.")


COMMANDS: dict[str, Any] = {"info": cache_info, "prune": cache_prune}

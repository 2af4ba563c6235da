"""The command that starts the local app."""

from typing import Annotated

import typer

from evalpipe.cli.output import Outputs, note, results


def ui(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Default: any free one.")] = 0,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the address.")
    ] = False,
    outputs: Outputs = None,
) -> None:
    """Read, compare and label runs in your browser. It serves this machine alone."""
    import threading
    import webbrowser

    from evalpipe.core.files import outputs_folder
    from evalpipe.core.secrets import load_environment
    from evalpipe.ui.server import serve

    def announce(address: str) -> None:
        print(address, file=results(), flush=True)
        note("anyone with this address can read the runs. Ctrl-C stops the app.")
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    load_environment()  # so that a key pasted into a note is known, and masked
    serve(outputs_folder(outputs), port, announce)

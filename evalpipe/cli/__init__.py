"""The command: arguments, exit codes and terminal output.

Each command imports what it needs when it runs, so that `--help` loads next to nothing.
"""

from evalpipe.cli.app import main

__all__ = ["main"]

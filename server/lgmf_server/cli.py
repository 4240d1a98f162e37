"""The `lgmf-server` program."""

from collections.abc import Sequence

from lgmf_core.support.command_line import run_program
from lgmf_server import commands


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. `arguments` defaults to `sys.argv`."""
    return run_program("lgmf-server", "Coordinate or simulate a study.", commands, arguments)

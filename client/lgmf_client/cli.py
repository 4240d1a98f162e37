"""The `lgmf-client` program."""

from collections.abc import Sequence

from lgmf_client import commands
from lgmf_core.support.command_line import run_program


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. `arguments` defaults to `sys.argv`."""
    return run_program("lgmf-client", "Take part in a study as a hospital.", commands, arguments)

"""Show this site's studies, their privacy cost, the remaining budget and the messages sent."""

import argparse

from lgmf_client.commands import add_state_arguments
from lgmf_core.support.errors import LgmfError
lazy from lgmf_client.enforcement.disclosure import format_sections
lazy from lgmf_client.enforcement.history import build_history
lazy from lgmf_client.enforcement.policy import Policy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_state_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    if not (arguments.home / "keys").is_dir():
        raise LgmfError(
            f"{arguments.home}: not a site's state directory. Give the --home that `join` uses."
        )
    policy = Policy.from_state_directory(arguments.home, arguments.policy)
    print(format_sections(build_history(arguments.home, policy)))

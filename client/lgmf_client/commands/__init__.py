"""One module for each command of `lgmf-client`."""

from argparse import ArgumentParser
from pathlib import Path


def add_invite_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "invite", metavar="INVITE", type=Path, help="this site's invite from the coordinator"
    )


def add_state_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--home",
        metavar="DIR",
        type=Path,
        required=True,
        help="state directory for keys, the privacy ledger and results; always use the same one",
    )
    parser.add_argument(
        "--policy", metavar="FILE", type=Path, help="default: DIR/policy.yaml, if there is one"
    )

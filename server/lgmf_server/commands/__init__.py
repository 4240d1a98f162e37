"""One module for each command of `lgmf-server`."""

from argparse import ArgumentParser
from pathlib import Path

from lgmf_server.transport import DEFAULT_INVITE_DAYS


def add_federation_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "federation", metavar="FEDERATION", type=Path, help="the directory from init"
    )


def add_bind_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--bind", metavar="HOST:PORT", help="where to listen, if not at the public address"
    )


def add_days_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--days",
        type=float,
        default=DEFAULT_INVITE_DAYS,
        help="days until an invite expires (default: %(default)g)",
    )

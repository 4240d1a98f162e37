"""Simulate membership inference attacks on a study's aggregates and its model."""

from argparse import ArgumentParser, Namespace

from lgmf_core.support.errors import LgmfError
from lgmf_server.simulation.arguments import (
    MODEL_HELP,
    add_study_arguments,
    build_study,
    find_site_loaders,
)
lazy from lgmf_server.simulation.audit_table import print_audit


def add_arguments(parser: ArgumentParser) -> None:
    add_study_arguments(parser)
    parser.add_argument("--model", metavar="NAME", help=f"{MODEL_HELP} (default: lgmf)")
    parser.add_argument(
        "--repeats", type=int, default=3, metavar="N", help="pairs of models to train (default: 3)"
    )


def run_command(arguments: Namespace) -> None:
    if arguments.repeats < 2:
        raise LgmfError(
            f"--repeats is {arguments.repeats}, but must be at least 2: "
            "the other repeats supply the attacker's shadow models."
        )
    study, loaders = build_study(arguments), find_site_loaders(arguments)

    print_audit(study, loaders, arguments.repeats)

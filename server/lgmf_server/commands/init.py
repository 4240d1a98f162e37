"""Create a federation: its certificate authority, a study file and one invite for each site."""

import argparse
from pathlib import Path

from lgmf_server.commands import add_bind_argument, add_days_argument
lazy from lgmf_core.study import MIN_SECURE_AGGREGATION_SITES
lazy from lgmf_core.support.errors import LgmfError
lazy from lgmf_core.transport.address import Address
lazy from lgmf_core.transport.invite import compute_ca_fingerprint
lazy from lgmf_server.transport.federation_directory import FederationDirectory

STUDY_TEMPLATE = """\
# Read by `lgmf-server run`. Every key is optional, and docs/study.md lists them all.
name: study

# The terms show these to each site's ethics board. Quote a text that contains a colon.
purpose:  # What the study is to find out, in a few plain sentences.
investigator:  # The principal investigator and their institution.
contact:  # Where a participant or a board can ask questions.
retention:  # How long the coordinator keeps the totals, the model and the report.

# The timeout for a site's reply to one message.
deadline_seconds: 120

evaluation:
  split: holdout  # Test on a fifth of each site. `none` trains on all subjects.

privacy:
  epsilon: 8  # `off` also needs `allow_non_private: true` in every site's policy.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "federation", metavar="FEDERATION", type=Path, help="a new or empty directory"
    )
    parser.add_argument(
        "--address", metavar="HOST:PORT", required=True, help="the address that sites connect to"
    )
    parser.add_argument("--sites", metavar="A,B,C", required=True, help="the sites' names")
    add_bind_argument(parser)
    add_days_argument(parser)


def run_command(arguments: argparse.Namespace) -> None:
    address = Address.parse(arguments.address)
    if address.ip and address.ip.is_unspecified:
        raise LgmfError(
            f"--address is {address}, which no site can connect to. Give this machine's public "
            "host name, and use --bind for the listening address."
        )
    sites = [name.strip() for name in arguments.sites.split(",")]
    bind = Address.parse(arguments.bind) if arguments.bind else None
    federation = FederationDirectory.create(
        arguments.federation, address, sites, STUDY_TEMPLATE, bind=bind, days=arguments.days
    )
    print(
        f"Created federation {compute_ca_fingerprint(federation.authority.certificate)}.\n"
        f"1. Review {federation.study_file}.\n"
        f"2. Send each site its own file from {federation.path / 'invites'}, privately. "
        f"Each works once, within {arguments.days:g} days.\n"
        f"3. Start the coordinator: lgmf-server run {federation.path}"
    )
    if len(sites) < MIN_SECURE_AGGREGATION_SITES:
        print(
            f"Secure aggregation needs at least {MIN_SECURE_AGGREGATION_SITES} sites, and a site's "
            "default policy refuses a study without it."
        )

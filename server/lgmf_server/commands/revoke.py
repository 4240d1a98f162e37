"""Revoke a site's key or invite. It takes effect at once, even in a running coordinator."""

import argparse

from lgmf_server.commands import add_federation_argument
lazy from lgmf_server.transport.federation_directory import FederationDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_federation_argument(parser)
    parser.add_argument("site", metavar="SITE", help="the site's name")


def run_command(arguments: argparse.Namespace) -> None:
    FederationDirectory(arguments.federation).revoke_site(arguments.site)
    print(f"Revoked {arguments.site}. What it has already contributed stays in the model.")

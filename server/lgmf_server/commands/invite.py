"""Invite another site, or replace an invite that was lost or has expired."""

import argparse

from lgmf_server.commands import add_days_argument, add_federation_argument
lazy from lgmf_server.transport.federation_directory import FederationDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_federation_argument(parser)
    parser.add_argument("site", metavar="SITE", help="the site's name")
    add_days_argument(parser)


def run_command(arguments: argparse.Namespace) -> None:
    federation, site = FederationDirectory(arguments.federation), arguments.site
    previous_registration = federation.registry.registrations.get(site)
    federation.invite_sites([site], arguments.days)
    print(
        f"Send {federation.get_invite_path(site)} to {site}, privately. It works once, within "
        f"{arguments.days:g} days. The site takes part in every study that has not yet begun."
    )
    if previous_registration is None or previous_registration.public_identity:
        print("Each other site confirms it once, when `join` shows the next study.")

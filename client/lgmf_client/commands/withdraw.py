"""Erase LGMF's copies of the participants whom site.yaml lists under `withdrawn`."""

import argparse
from pathlib import Path

from lgmf_core.support.errors import LgmfError
lazy from lgmf_client.enforcement.erasure import erase_participants
lazy from lgmf_core.cohort.problems import format_count
lazy from lgmf_core.cohort.reading import read_site
lazy from lgmf_core.cohort.site_file import read_withdrawn_ids


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="SITE", type=Path, required=True, help="the site's data directory")
    add("--home", metavar="DIR", type=Path, required=True, help="the state directory of `join`")


def run_command(arguments: argparse.Namespace) -> None:
    if not (arguments.home / "keys").is_dir():
        raise LgmfError(
            f"{arguments.home}: not a site's state directory. Give the --home that `join` uses."
        )
    read_site(arguments.data)  # Validates the identifiers, and replaces the site's cache entry.
    if not (withdrawn_ids := read_withdrawn_ids(arguments.data)):
        raise LgmfError(
            f"{arguments.data}: site.yaml lists nobody under `withdrawn`. Add a line such as "
            "`withdrawn: [sub-017]`."
        )
    for path in erase_participants(arguments.home, withdrawn_ids):
        print(f"Erased from {path}")
    print(
        f"{format_count(len(withdrawn_ids), 'participant')} withdrawn: {', '.join(withdrawn_ids)}. "
        "The cache and the state directory hold none of their data.\n"
        "You may now delete their scans and every cell of their rows but the identifier. Check "
        "your backups and any earlier output of `predict` too."
    )

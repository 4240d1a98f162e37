"""Take part in a federation's study. Run it again to resume, or to join the next study."""

import argparse
import logging
import sys
from functools import partial
from pathlib import Path

from lgmf_client.commands import add_invite_argument, add_state_arguments
from lgmf_core.support.errors import LgmfError
lazy from lgmf_client.dataset import LocalDataset
lazy from lgmf_client.enforcement.consent import ApprovalOptions
lazy from lgmf_client.enforcement.erasure import erase_participants
lazy from lgmf_client.enforcement.participation import LATEST_LINK_NAME
lazy from lgmf_client.enforcement.policy import Policy
lazy from lgmf_client.enforcement.state_directory import (
    lock_state_directory,
    require_durable_storage,
)
lazy from lgmf_client.transport.session import ClientSession
lazy from lgmf_core.cohort.problems import format_count
lazy from lgmf_core.cohort.reading import read_site
lazy from lgmf_core.cohort.validation.summary import list_site_warnings, summarise_site
lazy from lgmf_core.features.atlas_geometry import check_atlas_geometry
lazy from lgmf_core.transport.invite import Invite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_invite_argument(parser)
    parser.add_argument(
        "--data", metavar="SITE", type=Path, required=True, help="the site's data directory"
    )
    add_state_arguments(parser)
    parser.add_argument(
        "--yes", action="store_true", help="approve any study that the policy allows"
    )
    parser.add_argument(
        "--approve", metavar="CODE", default="", help="approve the study with this digest"
    )
    parser.add_argument(
        "--wait",
        metavar="SECONDS",
        type=float,
        help="how long to retry the connection (default: 60; no limit during a study)",
    )


def run_command(arguments: argparse.Namespace) -> None:
    if arguments.wait is not None and not arguments.wait >= 0:
        raise LgmfError(f"--wait is {arguments.wait:g}. Give zero or more seconds.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lgmf_client").setLevel(logging.INFO)
    invite = Invite.read(arguments.invite)
    site = read_site(arguments.data, name=invite.site)
    print(f"Site {invite.site}. Participants: {summarise_site(site)['Participants']}.", flush=True)
    if warning_count := len(list_site_warnings(site)):
        print(f"{format_count(warning_count, 'warning')}: run lgmf-client check {arguments.data}")
    check_atlas_geometry(site)  # Before enrolling, so that the result reveals nothing in a study.
    is_synthetic = site.synthetic
    del site  # Reloaded when the study starts, so the files can be corrected until then.

    state_directory: Path = arguments.home
    read_policy = partial(Policy.from_state_directory, state_directory, arguments.policy)
    confirm_prompt = _prompt_confirmation if sys.stdin and sys.stdin.isatty() else None
    approval = ApprovalOptions(
        arguments.yes, arguments.approve, confirm_prompt, partial(print, flush=True)
    )
    require_durable_storage(state_directory, is_synthetic=is_synthetic)
    with lock_state_directory(state_directory):
        ledger_path = read_policy().get_ledger_path(state_directory)
        require_durable_storage(ledger_path, is_synthetic=is_synthetic)
        dataset = LocalDataset.from_directory(arguments.data, invite.site)
        erase_participants(state_directory, dataset.read_withdrawn_ids())
        session = ClientSession(invite, dataset, read_policy, state_directory, approval)
        session.join_study(arguments.wait)
    latest_link = state_directory / LATEST_LINK_NAME
    link_note = f", linked from {latest_link}" if latest_link.exists() else ""
    print(f"The study's global and local results are in {session.results_directory}{link_note}.")


def _prompt_confirmation(question: str) -> bool:
    print(f"{question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")

"""Write a study's terms as one printable page for an ethics board, without enrolling."""

import argparse
from functools import partial
from pathlib import Path

from lgmf_client.commands import add_invite_argument, add_state_arguments
lazy from lgmf_client.dataset import LocalDataset
lazy from lgmf_client.enforcement.consent import ApprovalOptions
lazy from lgmf_client.enforcement.policy import Policy
lazy from lgmf_client.transport.session import ClientSession
lazy from lgmf_core.study import Study
lazy from lgmf_core.support.storage import write_atomically
lazy from lgmf_core.transport.invite import Invite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_invite_argument(parser)
    add_state_arguments(parser)
    parser.add_argument(
        "--study", metavar="FILE", type=Path, help="a copy of study.yaml; default: fetch it"
    )
    parser.add_argument(
        "--out", metavar="FILE", type=Path, default=Path("terms.html"), help="default: %(default)s"
    )


def run_command(arguments: argparse.Namespace) -> None:
    invite, study = Invite.read(arguments.invite), arguments.study and Study.read(arguments.study)
    read_policy = partial(Policy.from_state_directory, arguments.home, arguments.policy)
    session = ClientSession(
        invite, LocalDataset({}), read_policy, arguments.home, ApprovalOptions()
    )
    page, approval_code = session.render_terms(study)
    write_atomically(arguments.out, page.encode())
    print(
        f"The terms are in {arguments.out}. To accept them, give `join` --approve {approval_code}"
    )

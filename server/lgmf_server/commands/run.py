"""Coordinate the federation's study. Run it again to resume, or to start the next study."""

import argparse
import sqlite3

from lgmf_core.support.errors import LgmfError
from lgmf_server.commands import add_bind_argument, add_federation_argument
lazy from lgmf_core.transport.address import Address
lazy from lgmf_server.console import print_outcome
lazy from lgmf_server.transport.federation_directory import FederationDirectory
lazy from lgmf_server.transport.https_server import get_default_bind_address
lazy from lgmf_server.transport.logging_config import configure_logging
lazy from lgmf_server.transport.runner import StudyRunner
lazy from lgmf_server.transport.studies import StudyDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_federation_argument(parser)
    parser.add_argument(
        "--rounds", type=int, metavar="N", help="training rounds, overriding study.yaml"
    )
    parser.add_argument(
        "--new", action="store_true", help="start a new study instead of resuming the last"
    )
    parser.add_argument(
        "--yes", action="store_true", help="continue even if the forecast is near chance"
    )
    parser.add_argument(
        "--linger",
        type=float,
        default=30,
        metavar="SECONDS",
        help="how long to wait at the end for disconnected sites (default: %(default)s)",
    )
    add_bind_argument(parser)


def run_command(arguments: argparse.Namespace) -> int:
    if not arguments.linger >= 0:
        raise LgmfError(f"--linger is {arguments.linger:g}. Give zero or more seconds.")
    federation = FederationDirectory(arguments.federation)
    bind_option = arguments.bind or federation.registry.bind
    public_address = Address.parse(federation.registry.address)
    bind = Address.parse(bind_option) if bind_option else get_default_bind_address(public_address)
    with federation.acquire_run_lock():
        study = StudyDirectory.resume_or_create(
            federation, rounds=arguments.rounds, new=arguments.new
        )
        if study.notice:
            print(study.notice, flush=True)
        was_finished = study.record.is_finished
        if was_finished:
            print(
                f"This study has finished, and its results are in {federation.results_directory}. "
                f"To start another, change {federation.study_file} or pass --new.",
                flush=True,
            )
        if study.record.version == 1:  # Its journal cannot be replayed.
            return 0
        runner = StudyRunner(federation, study, arguments.yes)
        try:
            if was_finished and (restored_files := runner.finished_study.restore_results()):
                print(f"Rebuilt from the journal: {', '.join(restored_files)}.", flush=True)
            if not was_finished or runner.undelivered_nodes:
                with configure_logging(federation.log_file) as on_progress:
                    runner.run_study(bind, arguments.linger, on_progress)
        except (OSError, sqlite3.OperationalError) as error:
            raise LgmfError(
                f"{error}. Check the disk's free space and the permissions of {federation.path}, "
                "then repeat this command. It continues from the journal."
            ) from None

    failures = runner.finished_study.read_failures()
    if runner.outcome:
        print_outcome(runner.outcome)
        print(f"The results are in {federation.results_directory}.")
    else:
        for step, cause in failures.items():
            print(f"Failed, and left out of the results: {step} ({cause})")
    if undelivered := ", ".join(sorted(site.name for site in runner.undelivered_nodes.values())):
        remedy = (
            "Run this again while they run `lgmf-client join`."
            if runner.can_deliver
            else "This version of LGMF cannot replay the study, so send them model.safetensors "
            "and report.html by hand."
        )
        print(f"The results have not reached {undelivered}. {remedy}")
    return 1 if failures else 0

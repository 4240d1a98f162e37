"""Train and test a federation of simulated hospitals on this machine."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lgmf_server.simulation.arguments import (
    MODEL_HELP,
    add_study_arguments,
    build_study,
    find_site_loaders,
)
lazy from lgmf_server.console import print_outcome, show_progress_bar
lazy from lgmf_server.report.files import write_results
lazy from lgmf_server.simulation.permutations import add_permutation_test
lazy from lgmf_server.simulation.simulator import simulate
lazy from lgmf_server.simulation.staging import find_unused_directory, stage_results


def add_arguments(parser: ArgumentParser) -> None:
    add_study_arguments(parser)
    parser.add_argument("--model", metavar="NAME", help=f"{MODEL_HELP} (default: lgmf)")
    parser.add_argument(
        "--split", choices=("holdout", "cv", "loso", "none"), help="default: holdout"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new results directory")


def run_command(arguments: Namespace) -> int:
    study, loaders = build_study(arguments), find_site_loaders(arguments)

    output_directory = arguments.out or find_unused_directory("results")
    with stage_results(output_directory) as staging_directory, show_progress_bar() as on_progress:
        outcome = simulate(study, loaders, staging_directory, on_progress=on_progress)
        write_results(outcome, staging_directory)
    if study.evaluation.permutations:  # Runs last, so that interrupting it keeps the model.
        with (
            stage_results(output_directory, append=True) as staging_directory,
            show_progress_bar() as on_progress,
        ):
            outcome = add_permutation_test(outcome, loaders, on_progress)
            write_results(outcome, staging_directory)
    print_outcome(outcome)
    outputs = {
        "the model": outcome.classification,
        "each site's predictions": outcome.classification,
        "the report": "the report" not in outcome.failures,
        "the tables": outcome.tables,
    }
    output_names = ", ".join(name for name in outputs if outputs[name])
    print(f"The results are in {output_directory}: {output_names}.")
    return 1 if outcome.failures else 0

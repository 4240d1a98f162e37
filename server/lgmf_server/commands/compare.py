"""Compare models and ablations on the same folds: federated, pooled and local baseline."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lgmf_server.simulation.arguments import (
    ABLATIONS,
    MODEL_HELP,
    TRAINING_MODES,
    add_study_arguments,
    build_study,
    find_site_loaders,
)
lazy from lgmf_server.console import SYNTHETIC_NOTICE, show_progress_bar
lazy from lgmf_server.simulation.comparison_table import (
    build_comparison_rows,
    print_comparison,
    run_comparison,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_study_arguments(parser)

    def add_list_option(
        option: str, choices: list[str], default: list[str], description: str
    ) -> None:
        help_text = f"{description}, from: {' '.join(choices)}"
        parser.add_argument(
            option, nargs="+", choices=choices, default=default, metavar="NAME", help=help_text
        )

    parser.add_argument(
        "--models",
        nargs="+",
        default=[],
        metavar="NAME",
        help=f"{MODEL_HELP}; the first is the reference (default: the study's)",
    )
    add_list_option(
        "--training", [*TRAINING_MODES], [], "the first model's training modes (default: all)"
    )
    add_list_option("--ablations", [*ABLATIONS, "all"], [], "variants of the first model")
    parser.add_argument("--split", choices=("holdout", "cv", "loso"), help="default: cv")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="average over N seeds")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("comparison"),
        metavar="DIR",
        help="caches finished runs, so the same command resumes (default: comparison)",
    )


def run_command(arguments: Namespace) -> None:
    study, loaders = build_study(arguments, "cv"), find_site_loaders(arguments)

    rows = build_comparison_rows(study, arguments.models, arguments.training, arguments.ablations)
    sites = {name: load() for name, load in loaders.items()}
    with show_progress_bar() as on_progress:
        results = run_comparison(rows, sites, arguments.seeds, arguments.out, on_progress)
    print_comparison(results)
    if any(site.synthetic for site in sites.values()):
        print(SYNTHETIC_NOTICE)

"""Forecast a private study's AUROC from the sites' sizes and ε, without any data."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lgmf_core.support.errors import LgmfError
lazy from lgmf_core.privacy.secure_aggregation.fixed_point import MAX_SITES
lazy from lgmf_core.privacy.secure_aggregation.identity import Identity
lazy from lgmf_core.protocol.forecast import build_forecast
lazy from lgmf_core.protocol.plan import Plan
lazy from lgmf_core.study import Study

MAX_SITE_SUBJECTS = 10**7


def add_arguments(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "sizes", metavar="N", type=int, nargs="+", help="each site's number of diagnosed subjects"
    )
    add_argument(
        "--epsilon", metavar="E", nargs="+", default=[], help="values to try (default: the study's)"
    )
    add_argument(
        "--study", metavar="FILE", type=Path, help="a study file, for its split and privacy"
    )


def run_command(arguments: Namespace) -> None:
    subject_counts: list[int] = arguments.sizes
    if len(subject_counts) > MAX_SITES or not all(
        0 < count <= MAX_SITE_SUBJECTS for count in subject_counts
    ):
        raise LgmfError(
            f"Got {len(subject_counts)} site sizes, from {min(subject_counts):,} to "
            f"{max(subject_counts):,}. Give up to {MAX_SITES} sites, "
            f"each of 1 to {MAX_SITE_SUBJECTS:,} subjects."
        )
    study = Study.read(arguments.study) if arguments.study else Study()
    studies = [study.changed({"privacy.epsilon": epsilon}) for epsilon in arguments.epsilon] or [
        study
    ]
    identities = tuple(
        Identity.generate().build_public_identity(f"site-{index}")
        for index in range(len(subject_counts))
    )
    for variant in studies:
        forecast = build_forecast(
            Plan(
                run_id="forecast",
                requested_study=variant,
                public_identities=identities,
                subject_counts=tuple(subject_counts),
            )
        )
        print(forecast.text if forecast else "No model is noised, so there is nothing to forecast.")

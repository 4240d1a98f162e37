"""Write the synthetic cohort as site directories, to use as a template for your own data."""

import argparse
import tempfile
from pathlib import Path

lazy from rich.console import Console
lazy from rich.progress import track

from lgmf_core.support.errors import LgmfError
lazy from lgmf_core.cohort.synthetic import create_synthetic_sites
lazy from lgmf_core.cohort.writing import write_site


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output_directory", metavar="DIR", type=Path, help="a new or empty directory"
    )
    parser.add_argument("--sites", type=int, default=24, help="default: %(default)s")
    parser.add_argument(
        "--subjects", type=int, default=2442, help="over all sites (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument(
        "--effect", type=float, default=1.0, help="size of the disease effect; 0 plants none"
    )


def run_command(arguments: argparse.Namespace) -> None:
    output_directory: Path = arguments.output_directory
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise LgmfError(f"{output_directory}: already in use. Name a new or empty directory.")
    loaders = create_synthetic_sites(
        seed=arguments.seed,
        site_count=arguments.sites,
        subject_count=arguments.subjects,
        effect=arguments.effect,
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    # Sites are moved at the end, so an interrupted run leaves no partial cohort.
    with tempfile.TemporaryDirectory(dir=output_directory, prefix=".draft-") as staging_directory:
        for name in track(loaders, "Writing sites", console=Console(stderr=True), transient=True):
            write_site(loaders[name](), Path(staging_directory, name))
        for name in loaders:
            Path(staging_directory, name).rename(output_directory / name)
    print(
        f"Wrote {arguments.subjects:,} synthetic subjects at {len(loaders)} sites "
        f"to {output_directory}."
    )

"""Options shared by `simulate`, `compare` and `audit`. Lazy imports keep `--help` fast."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

lazy from lgmf_core.cohort.reading import find_sites
lazy from lgmf_core.cohort.synthetic import create_synthetic_sites
lazy from lgmf_core.models.encoders.encoder import load_encoder
lazy from lgmf_core.study import Study
lazy from lgmf_server.simulation.simulator import SiteLoaders

MODEL_HELP = "lgmf, linear, tagcn, gcn, gat, gin or an installed encoder"
TRAINING_MODES = ("federated", "pooled", "alone")
ABLATIONS: dict[str, dict[str, object]] = {
    "no-library": {"library.enabled": False},
    "no-cmd": {"losses.cmd": 0},
    "no-adversary": {"losses.adversary": 0},
    "no-combat": {"harmonisation.combat": False},
    "no-motion": {"harmonisation.motion": False},
    "no-anatomy": {"data.anatomy": "off"},
    "no-site-term": {"model.site_term": False},
    "no-direct-path": {"model.direct_path": False},
    "direct-path-only": {"model.name": "linear"},
    "as-published": {"model.components": 0, "model.layers": 9, "model.direct_path": False},
}
STUDY_KEYS_BY_OPTION = {
    "model": "model.name",
    "rounds": "training.rounds",
    "seed": "seed",
    "split": "evaluation.split",
    "epsilon": "privacy.epsilon",
}


def add_study_arguments(parser: ArgumentParser) -> None:
    """Add the options that select the data and override the study file."""
    add_argument = parser.add_argument
    add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="one subdirectory per site (default: a synthetic cohort)",
    )
    add_argument(
        "--study", type=Path, metavar="FILE", help="a study file; other options override it"
    )
    add_argument(
        "--rounds",
        type=int,
        metavar="N",
        help="training rounds (default: stop early on validation)",
    )
    add_argument(
        "--seed", type=int, metavar="N", help="seeds splits, weights and noise (default: 0)"
    )
    add_argument(
        "--epsilon", metavar="E", help="train privately at this ε for each model, or `off`"
    )


def build_study(arguments: Namespace, default_split: str | None = None) -> Study:
    """Read `--study`, or take the default study, and apply the other options to it.

    Args:
        arguments: The parsed options.
        default_split: The split to use if neither `--split` nor the study file sets one.
    """
    study = Study.read(arguments.study) if arguments.study else Study()
    values = {key: getattr(arguments, option, None) for option, key in STUDY_KEYS_BY_OPTION.items()}
    changes = {key: value for key, value in values.items() if value is not None}
    if default_split and "split" not in study.evaluation.model_fields_set:
        changes.setdefault("evaluation.split", default_split)
    if "evaluation.split" in changes:
        changes["evaluation.external_site"] = None
    study = study.changed(changes)
    if encoder_name := study.model.encoder_name:
        load_encoder(encoder_name)  # Raises for an unknown name, before any data is read.
    return study


def find_site_loaders(arguments: Namespace) -> SiteLoaders:
    """Return loaders for the sites under `--data`, or for the synthetic demo cohort."""
    return find_sites(arguments.data) if arguments.data else create_synthetic_sites()

"""Score new patients with a trained model and this hospital's past cases."""

import argparse
from pathlib import Path

lazy import torch

from lgmf_core.support.errors import LgmfError
lazy from lgmf_client.prediction import Predictor
lazy from lgmf_core.cohort.problems import format_count, format_items


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("new", metavar="NEW", type=Path, help="the new patients' directory")
    add("--model", metavar="FILE", type=Path, required=True, help="a study's model.safetensors")
    add("--cases", metavar="SITE", type=Path, required=True, help="the past cases' directory")
    add("--out", metavar="FILE.csv", type=Path, required=True, help="FILE.html is written too")
    add("--site", metavar="NAME", help="the hospital's name in the study (default: that of SITE)")
    add("--prevalence", metavar="P", type=float, help="fraction of patients (default: the study's)")
    add("--recalibration", metavar="FILE", type=Path, help="default: any in the model's directory")
    add(
        "--labels",
        metavar="ATLAS=FILE",
        type=_parse_label_argument,
        action="append",
        default=[],
        help="a table that names an atlas's regions",
    )


def run_command(arguments: argparse.Namespace) -> None:
    csv_path: Path = arguments.out
    if csv_path.suffix.lower() != ".csv" or csv_path.is_dir():
        raise LgmfError(f"{csv_path}: not a CSV file name. Give --out a name that ends in .csv.")

    # The matrices are small: more threads gain little, and contend on a busy machine.
    torch.set_num_threads(1)
    predictor = Predictor(
        arguments.model,
        arguments.cases,
        site=arguments.site,
        labels=dict(arguments.labels),
        prevalence=arguments.prevalence,
        recalibration=arguments.recalibration,
    )
    predictions = predictor.predict(arguments.new)
    page_path = csv_path.with_suffix(".html")
    predictions.write_csv(csv_path)
    predictions.write_page(page_path)
    print(predictions.verdict_statement)
    for note in predictions.notes:
        print(note)
    patients = predictions.patients
    if outlier_ids := [patient.participant_id for patient in patients if patient.unusual]:
        print(f"Unlike the model's data, so the score is unreliable: {format_items(outlier_ids)}.")
    if predictions.synthetic:
        print("The model or the data is synthetic, so these scores say nothing about anyone.")
    print(f"Scored {format_count(len(patients), 'patient')}: see {csv_path} and {page_path}.")


def _parse_label_argument(text: str) -> tuple[str, Path]:
    atlas, _, path = text.partition("=")
    if not path:
        raise argparse.ArgumentTypeError(
            f"got {text!r}; expected ATLAS=FILE, such as cc200=labels.tsv"
        )
    return atlas, Path(path)

"""Test a trained model on this hospital's diagnosed cases, and recalibrate it for `predict`."""

import argparse
from pathlib import Path

lazy import torch

lazy from lgmf_client.prediction.assessment import assess
lazy from lgmf_client.prediction.recalibration import get_recalibration_path
lazy from lgmf_client.site_page import MODEL_NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", metavar="SITE", type=Path, help="the cases' directory")
    add("--model", metavar="FILE", type=Path, required=True, help="a study's model.safetensors")
    add("--out", metavar="DIR", type=Path, required=True, help="for site.html and predictions.csv")
    add("--site", metavar="NAME", help="the hospital's name in a study that only tested on it")
    add(
        "--results",
        metavar="DIR",
        type=Path,
        help="the study's results, with its scan fingerprints; default: the model's directory",
    )
    add("--recalibration", metavar="FILE", type=Path, help="default: in the model's directory")


def run_command(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    assessment = assess(
        arguments.model, arguments.cases, site=arguments.site, results_directory=arguments.results
    )
    assessment.write(arguments.out)
    result = assessment.result
    path = arguments.recalibration or get_recalibration_path(arguments.model, result.site)
    assessment.recalibration.write(path)
    for key, auroc, low, high in result.table().itertuples():
        print(f"AUROC, {MODEL_NAMES[key].lower()}: {auroc:.2f} ({low:.2f} to {high:.2f})")
    print(result.summary)
    print(result.overlap_note)
    if assessment.synthetic:
        print("The model or the data is synthetic, so these metrics say nothing about anyone.")
    usage = (
        "Give it to `predict` as --recalibration"
        if arguments.recalibration
        else "`predict` uses it"
    )
    print(f"See {arguments.out / 'site.html'}. The recalibration is {path}. {usage}.")

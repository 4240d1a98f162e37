"""Extract a site directory from preprocessed MNI-space images. Run it again to resume."""

import argparse
import re
import sys
from pathlib import Path

from lgmf_core.support.errors import LgmfError
lazy from lgmf_client.extraction.images import find_images
lazy from lgmf_client.extraction.job import extract_site

DENOISING_STRATEGIES = ("simple", "simple+gsr", "scrubbing", "scrubbing+gsr", "compcor", "none")
FMRIPREP_PATTERNS = {
    "--bold": "**/func/{id}_*task-rest*_space-MNI*_desc-preproc_bold.nii*",
    "--grey": "**/anat/{id}_*space-MNI*_label-GM_*probseg.nii*",
    "--white": "**/anat/{id}_*space-MNI*_label-WM_*probseg.nii*",
}
FMRIPREP_T1_PATTERN = "**/anat/{id}_*space-MNI*_desc-preproc_T1w.nii*"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGES", type=Path, help="such as fMRIPrep's output")
    parser.add_argument(
        "--out", metavar="SITE", type=Path, required=True, help="the site directory"
    )
    parser.add_argument(
        "--atlas",
        metavar="NAME=IMAGE",
        type=_parse_atlas_argument,
        action="append",
        default=[],
        help="extract time series with this label image; may be repeated",
    )
    parser.add_argument(
        "--denoising", choices=DENOISING_STRATEGIES, default="simple", help="default: %(default)s"
    )
    parser.add_argument(
        "--radiomics", action="store_true", help="extract features of grey- and white-matter maps"
    )
    parser.add_argument(
        "--t1",
        metavar="PATTERN",
        nargs="?",
        const=FMRIPREP_T1_PATTERN,
        help="extract slices of T1 images for the brain-age encoder; default: %(const)s",
    )
    for option, pattern in FMRIPREP_PATTERNS.items():
        parser.add_argument(option, metavar="PATTERN", default=pattern, help="default: %(default)s")


def run_command(arguments: argparse.Namespace) -> int:
    directory, atlases = arguments.images, dict(arguments.atlas)
    if not directory.is_dir():
        raise LgmfError(f"{directory}: no such directory. Give the directory of the images.")
    if not (atlases or arguments.radiomics or arguments.t1):
        raise LgmfError("Nothing to extract. Give --atlas NAME=IMAGE, --radiomics or --t1.")
    if len(atlases) < len(arguments.atlas):
        names = ", ".join(name for name, _ in arguments.atlas)
        raise LgmfError(f"--atlas repeats a name ({names}). Give each atlas a unique name.")

    scans = find_images(directory, arguments.bold, "--bold") if atlases else []
    tissue_maps = {}
    if arguments.radiomics:
        tissue_maps["gm"] = find_images(directory, arguments.grey, "--grey")
        tissue_maps["wm"] = find_images(directory, arguments.white, "--white")
    t1_images = find_images(directory, arguments.t1, "--t1") if arguments.t1 else []
    result = extract_site(
        arguments.out, scans, atlases, arguments.denoising, tissue_maps, t1_images
    )

    for failure in result.failures:
        print(f"error: {failure}", file=sys.stderr)
    print(
        f"Images: {result.extracted_count} extracted, {result.up_to_date_count} up to date, "
        f"{len(result.failures)} failed."
    )
    template = result.participants_template
    instruction = f"Fill in {template}, then run" if template else "Next, run"
    print(f"{instruction} `lgmf-client check {arguments.out}`.")
    return 1 if result.failures else 0


def _parse_atlas_argument(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not path or not re.fullmatch(r"\w[\w-]*", name):
        raise argparse.ArgumentTypeError(
            f"expected NAME=IMAGE, such as aal=aal.nii.gz, not {text!r}"
        )
    return name.lower(), Path(path).expanduser()

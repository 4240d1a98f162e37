"""Run one extraction step per image, with a progress bar, continuing after a failed step."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lgmf_client.extraction import radiomics
from lgmf_client.extraction.images import ImageFile
from lgmf_client.extraction.regional_series import AtlasImage
from lgmf_client.extraction.site_builder import SiteBuilder
from lgmf_core.cohort.problems import UnusableFileError, format_items
from lgmf_core.support.errors import LgmfError


@dataclass
class ExtractionResult:
    """Image counts and error messages, and the participants table to fill in if one was written."""

    extracted_count: int = 0
    up_to_date_count: int = 0
    failures: list[str] = field(default_factory=list)
    participants_template: Path | None = None


def extract_site(
    site_directory: Path,
    scans: list[ImageFile],
    atlas_files: dict[str, Path],
    denoising: str,
    tissue_maps: dict[str, list[ImageFile]],
    t1_images: list[ImageFile],
) -> ExtractionResult:
    """Extract every image whose output in `site_directory` is missing or stale.

    Args:
        site_directory: The output directory, which is created if necessary.
        scans: BOLD images, each of which yields one time series table per atlas.
        atlas_files: Label images by atlas name.
        denoising: A choice of `--denoising`.
        tissue_maps: The maps for radiomics by tissue, "gm" or "wm". One per participant.
        t1_images: The images for the brain-age encoder. One per participant.
    """
    builder = SiteBuilder(site_directory)
    atlases = {name: AtlasImage.from_file(path) for name, path in atlas_files.items()}
    steps = [(scan, partial(builder.add_series, scan, atlases, denoising)) for scan in scans]
    _check_unique_participants(t1_images, "--t1")
    steps += [(image, partial(builder.add_t1, image)) for image in t1_images]
    for tissue, images in tissue_maps.items():
        radiomics.get_mirp_version()  # Without mirp, fail before hours of time series extraction.
        _check_unique_participants(images, "--grey and --white")
        steps += [(image, partial(builder.add_radiomics, tissue, image)) for image in images]
    builder.restrict_permissions()
    if scans:
        builder.declare_denoising(denoising)

    result, console = ExtractionResult(), Console(stderr=True)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
        for number, (image, step) in enumerate(bar.track(steps, description="Extracting"), 1):
            status = _run_step(image, step, result)
            if not console.is_terminal:  # A log file cannot show a progress bar.
                console.out(f"[{number}/{len(steps)}] {image.path.name}: {status}")
    for tissue in tissue_maps:
        builder.write_radiomics_table(tissue)
    result.participants_template = builder.write_participants_template(
        image.participant for image, _ in steps
    )
    return result


def _check_unique_participants(images: list[ImageFile], options: str) -> None:
    counts = Counter(image.participant for image in images)
    if repeated := [participant for participant, count in counts.items() if count > 1]:
        raise LgmfError(
            f"{format_items(repeated)}: images from several sessions. Narrow {options} to one."
        )


def _run_step(image: ImageFile, step: Callable[[], bool], result: ExtractionResult) -> str:
    """Run `step`, record it in `result`, and return its status text."""
    try:
        # Users cannot act on nilearn's and mirp's deprecation warnings.
        with warnings.catch_warnings(action="ignore"):
            was_extracted = step()
    except UnusableFileError as error:
        result.failures.append(str(error))
    except Exception as error:  # One corrupt image must not abort a job that takes hours.
        cause = " ".join(str(error).split()).rstrip(".")
        result.failures.append(f"{image.path}: {cause}. Check the file, then run again.")
    else:
        result.extracted_count += was_extracted
        result.up_to_date_count += not was_extracted
        return "extracted" if was_extracted else "up to date"
    return "failed"

"""Write a site in the standard layout."""

import shutil
from pathlib import Path

import numpy as np
import yaml

from lgmf_core.cohort.anatomy import is_volumetry_measure
from lgmf_core.cohort.discovery import MATRIX_DIRECTORY, SERIES_DIRECTORY, T1_DIRECTORY
from lgmf_core.cohort.site_data import SiteData


def write_site(site: SiteData, directory: Path) -> None:
    """Write `site` to `directory`, so that `read_site` restores it to seven significant digits."""
    directory.mkdir(parents=True, exist_ok=True)
    participants = site.participants.drop(columns="diagnosis_as_written", errors="ignore")
    participants = participants.assign(sex=participants["sex"].map({1: "M", 0: "F"})).dropna(
        axis=1, how="all"
    )
    participants.to_csv(directory / "participants.tsv", sep="\t", na_rep="n/a")

    for atlas, scans in site.series.items():
        subdirectory = MATRIX_DIRECTORY if atlas in site.connectivity_only else SERIES_DIRECTORY
        atlas_directory = directory / subdirectory / atlas
        atlas_directory.mkdir(parents=True, exist_ok=True)
        for participant, scan in zip(participants.index, scans, strict=True):
            np.savetxt(
                atlas_directory / f"{participant}.tsv",
                scan,
                fmt="%.7g",
                delimiter="\t",
                header="\t".join(site.regions[atlas]),
                comments="",
                encoding="utf-8",
            )

    if len(site.anatomy.columns):
        (directory / "anatomy").mkdir(exist_ok=True)
        site.anatomy.dropna(how="all").to_csv(
            directory / "anatomy" / "features.tsv", sep="\t", na_rep="n/a", float_format="%.7g"
        )

    for participant, t1_path in site.t1_paths.items():
        (directory / T1_DIRECTORY).mkdir(exist_ok=True)
        shutil.copyfile(t1_path, directory / T1_DIRECTORY / f"{participant}.npy")

    site_values = {
        "repetition_time": site.repetition_time,
        "denoising": site.denoising,
        "synthetic": site.synthetic,
        "features": [name for name in site.anatomy if not is_volumetry_measure(name)],
    }
    if settings := {key: value for key, value in site_values.items() if value}:
        (directory / "site.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")

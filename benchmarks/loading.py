"""Time `lgmf-client check` on a large synthetic site, from its files and from the cache."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from lgmf_core.cohort.formats.filesystem import MAX_SERIES_BYTES
from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.cohort.writing import write_site

CLIENT = Path(sys.executable).with_name("lgmf-client")
TIME_POINT_COUNT = 200


def write_large_site(
    directory: Path, subject_count: int, anatomy_feature_count: int, number_format: str
) -> None:
    """Write AAL-116 and CC200 series, with each value in the printf `number_format`."""
    sizes = {
        "site_count": 1,
        "subject_count": subject_count,
        "anatomy_feature_count": anatomy_feature_count,
    }
    (load,) = create_synthetic_sites(region_count=2, **sizes).values()
    site = load()
    write_site(replace(site, series={}), directory)
    rng = np.random.default_rng(0)
    for atlas, region_count in {"aal": 116, "cc200": 200}.items():
        (directory / "timeseries" / atlas).mkdir(parents=True)
        for participant in site.participants.index:
            scan = rng.normal(size=(TIME_POINT_COUNT, region_count))
            path = directory / "timeseries" / atlas / f"{participant}.1D"
            np.savetxt(path, scan, fmt=number_format, delimiter="\t")


def time_check(directory: Path, cache: Path, expected: str = "The site is ready") -> float:
    """Return the command's wall time in seconds, including interpreter start-up."""
    environment = os.environ | {"LGMF_CACHE": str(cache)}
    start_time = time.perf_counter()
    process = subprocess.run(
        [CLIENT, "check", directory], env=environment, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start_time
    if expected not in process.stdout:
        sys.exit(process.stdout + process.stderr)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=1000)
    parser.add_argument("--anatomy-features", type=int, default=2418)
    parser.add_argument("--digits", type=int, default=7, help="significant digits in the files")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        site, oversized_site = Path(temporary_directory, "site"), Path(temporary_directory, "small")
        number_format = f"%.{arguments.digits}g"
        write_large_site(site, arguments.subjects, arguments.anatomy_features, number_format)
        write_large_site(oversized_site, 2, 0, number_format)
        os.truncate(next(oversized_site.rglob("*.1D")), 10 * MAX_SERIES_BYTES)
        megabytes = sum(path.stat().st_size for path in site.rglob("*.*")) / 1e6
        print(
            f"{arguments.subjects:,} synthetic subjects, two atlases, {megabytes:,.0f} MB of text"
        )

        caches = [
            Path(temporary_directory, f"cache-{repeat}") for repeat in range(arguments.repeats)
        ]
        timings = {
            "from the files": [time_check(site, cache) for cache in caches],
            "from the cache": [time_check(site, cache) for cache in caches],
            "refusing a 2 GB file": [
                time_check(oversized_site, cache, "over the limit") for cache in caches
            ],
        }
    for name, seconds in timings.items():
        range_text = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name:22}{statistics.median(seconds):6.2f} s  ({range_text})")


if __name__ == "__main__":
    main()

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lgmf_core.cohort.reading import read_site
from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.cohort.writing import write_site
from lgmf_core.support.errors import LgmfError


class DiskSite:
    """A valid site directory that a test can modify or corrupt, and then read."""

    def __init__(self, path, site):
        self.path, self.site = path, site
        self.ids = list(site.participants.index)
        self.scans = dict(zip(self.ids, site.series["atlas12"], strict=True))
        write_site(site, path)

    def get_scan_path(self, row):
        return self.path / "timeseries" / "atlas12" / f"{self.ids[row]}.tsv"

    def read_table(self):
        return pd.read_csv(self.path / "participants.tsv", sep="\t", dtype=str)

    def write_table(self, table):
        table.to_csv(self.path / "participants.tsv", sep="\t", index=False)

    def remove_paths(self, *names):
        for path in (self.path / name for name in names):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def prepare_path(self, name) -> Path:
        """Return the path of `name` in the site, after creating its parent directory."""
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.path / name

    def write_site_file(self, text):
        self.prepare_path("site.yaml").write_text(text)

    def read_site(self):
        return read_site(self.path)

    def read_error(self):
        """Return the one-line error that reading the site raises."""
        with pytest.raises(LgmfError) as error_info:
            self.read_site()
        assert "\n" not in str(error_info.value)
        return str(error_info.value)

    def assert_same_scans(self, actual):
        for scan, expected in zip(actual, self.scans.values(), strict=True):
            assert scan.dtype == np.float32
            np.testing.assert_allclose(scan, expected, atol=1e-5 * np.abs(expected).max())

    def assert_same_participants(self, actual):
        columns = ["diagnosis", "age", "sex", "education", "mean_fd"]
        pd.testing.assert_frame_equal(actual[columns], self.site.participants[columns])


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LGMF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def disk_site(tmp_path):
    (load,) = create_synthetic_sites(
        site_count=1, subject_count=6, region_count=12, anatomy_feature_count=4
    ).values()
    return DiskSite(tmp_path / "hospital", load())

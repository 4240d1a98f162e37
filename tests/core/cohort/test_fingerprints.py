from dataclasses import replace

import numpy as np
import pytest

import toy
from lgmf_core.cohort.fingerprints import FingerprintIndex, compute_fingerprints
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.cohort.training_fingerprints import TrainingFingerprints, erase_fingerprints
from lgmf_core.support.errors import LgmfError


@pytest.fixture(scope="module")
def site():
    [site] = toy.make_cohort(site_count=1, subject_count=150).values()
    return site


def compute_transformed_fingerprints(site: SiteData, transform, *, is_matrix=False):
    atlas = next(iter(site.series))
    series = {atlas: [transform(scan).astype(np.float32) for scan in site.series[atlas]]}
    transformed = replace(site, series=series, connectivity_only=(atlas,) * is_matrix)
    return compute_fingerprints(transformed, atlas)


def zero_fill_volumes(scan):
    return scan * (np.arange(len(scan)) % 50 < 30)[:, None]


@pytest.mark.parametrize(
    ("transform", "is_matrix"),
    [
        (lambda scan: scan[3:], False),
        (lambda scan: scan[10:-10], False),
        (lambda scan: (scan / scan.std(0))[3:].round(1), False),
        (lambda scan: np.corrcoef(scan.T).round(2), True),
    ],
    ids=["trimmed", "trimmed at both ends", "standardised and rounded", "matrix"],
)
def test_transformed_scan_matches_only_its_original(site, transform, is_matrix):
    index = FingerprintIndex(compute_transformed_fingerprints(site, np.copy))
    copies = compute_transformed_fingerprints(site, transform, is_matrix=is_matrix)
    assert [index.find_matches(copy) for copy in copies.values()] == [[key] for key in copies]


def test_zero_filled_volumes_do_not_match_between_subjects(site):
    fingerprints = compute_transformed_fingerprints(site, zero_fill_volumes)
    index = FingerprintIndex(fingerprints)
    assert all(index.find_matches(value) == [key] for key, value in fingerprints.items())


def test_hashes_are_stable_between_releases(site):
    scan = np.arange(1200).reshape(100, 12) ** 3 % 1009
    fingerprint, *_ = compute_transformed_fingerprints(site, lambda _: scan).values()
    assert [int(hashes.sum()) for hashes in fingerprint] == [112094936612, 173996394230]


def test_erasure_removes_one_subject_from_the_file(site, tmp_path):
    path, fingerprints = tmp_path / "scans.json", compute_transformed_fingerprints(site, np.copy)
    TrainingFingerprints.from_fingerprints(site.name, "digest", fingerprints).write(path)
    erased_id, kept_id, *_ = fingerprints
    assert erase_fingerprints(path, [erased_id, "unknown"]) == 1
    record = TrainingFingerprints.read(path)
    index = FingerprintIndex(record.decode_fingerprints())
    assert erased_id not in path.read_text() and record.erased_count == 1
    assert index.find_matches(fingerprints[erased_id]) == []
    assert index.find_matches(fingerprints[kept_id]) == [kept_id]

    path.write_text(path.read_text().replace(record.subjects[kept_id][0], "AAAA"))
    with pytest.raises(LgmfError, match="damaged"):
        TrainingFingerprints.read(path)

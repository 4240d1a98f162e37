import os
import shutil
import time

import numpy as np
import pandas as pd

from lgmf_core.cohort import cache, reading


def test_second_read_is_identical_and_parses_no_file(disk_site, cache_directory, monkeypatch):
    before = sorted(disk_site.path.rglob("*"))
    first = disk_site.read_site()
    monkeypatch.delattr(reading, "load_site_files")
    second = disk_site.read_site()
    pd.testing.assert_frame_equal(first.participants, second.participants, check_exact=True)
    pd.testing.assert_frame_equal(first.anatomy, second.anatomy, check_exact=True)
    np.testing.assert_array_equal(first.series["atlas12"], second.series["atlas12"])
    assert (second.synthetic, second.repetition_time) == (True, first.repetition_time)
    assert sorted(disk_site.path.rglob("*")) == before
    (entry,) = cache_directory.glob("sites/*.zip")
    assert entry.stat().st_mode & 0o077 == entry.parent.stat().st_mode & 0o077 == 0


def test_change_with_same_size_and_mtime_invalidates_entry(disk_site, cache_directory):
    first = disk_site.read_site().series["atlas12"][0]
    path, status = disk_site.get_scan_path(0), disk_site.get_scan_path(0).stat()
    time.sleep(0.02)  # File timestamps have coarse resolution.
    path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    np.testing.assert_allclose(disk_site.read_site().series["atlas12"][0], first[::-1], atol=1e-5)

    disk_site.write_site_file("repetition_time: 0.8")
    assert disk_site.read_site().repetition_time == 0.8
    disk_site.remove_paths("anatomy")
    assert disk_site.read_site().anatomy.shape == (6, 0)
    assert len(list(cache_directory.glob("sites/*.zip"))) == 1


def test_corrupt_entry_is_replaced(disk_site, cache_directory):
    scan = disk_site.read_site().series["atlas12"][0].tobytes()
    (entry,) = cache_directory.glob("sites/*.zip")
    content = entry.read_bytes()
    for corrupt_content in (content[:1000], content.replace(scan, bytes(len(scan)))):
        entry.write_bytes(corrupt_content)
        disk_site.assert_same_scans(disk_site.read_site().series["atlas12"])


def test_entry_of_deleted_directory_is_removed(disk_site, cache_directory, tmp_path):
    reading.read_site(shutil.copytree(disk_site.path, tmp_path / "copy"))
    (orphaned_entry,) = cache_directory.glob("sites/*.zip")
    shutil.rmtree(tmp_path / "copy")
    disk_site.read_site()
    assert not orphaned_entry.exists()


def test_read_succeeds_when_cache_is_disabled_or_unusable(disk_site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    before = sorted(tmp_path.rglob("*"))
    for cache_setting in ("off", disk_site.path / "cache", tmp_path / "file"):
        monkeypatch.setenv("LGMF_CACHE", str(cache_setting))
        assert len(disk_site.read_site()) == 6
    assert sorted(tmp_path.rglob("*")) == before


def test_reader_source_change_alters_signature(tmp_path, monkeypatch):
    (tmp_path / "readers").mkdir()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "cache.py"))
    before = cache.compute_signature([], "")
    (tmp_path / "readers" / "new.py").write_text("pass")
    assert cache.compute_signature([], "") != before

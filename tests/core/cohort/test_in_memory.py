from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lgmf_core.cohort.in_memory import build_site
from lgmf_core.support.errors import LgmfError

PARTICIPANTS = pd.DataFrame(
    {"subject": [12, 3, 7], "Group": ["MDD", "HC", None], "age": [30, np.nan, 41.5], "sex": "F"}
)
SCANS = np.random.default_rng(0).normal(5, 1, size=(3, 70, 6))


def test_in_memory_site_equals_site_read_from_files(disk_site):
    expected = disk_site.read_site()
    site = build_site(
        "hospital",
        disk_site.read_table().set_index("participant_id")[::-1],
        timeseries={"Atlas12": disk_site.scans},
        anatomy=disk_site.site.anatomy,
        repetition_time=expected.repetition_time,
    )
    pd.testing.assert_frame_equal(site.participants, expected.participants)
    pd.testing.assert_frame_equal(site.anatomy, expected.anatomy)
    disk_site.assert_same_scans(site.series["atlas12"])
    assert site.repetition_times == expected.repetition_times


def test_scans_follow_row_order_and_labels_are_normalised():
    matrices = [np.corrcoef(scan.T) for scan in SCANS]
    site = build_site(
        "clinic",
        PARTICIPANTS,
        timeseries={"a": SCANS},
        connectivity={"b": matrices},
        regions={"a": list("uvwxyz")},
        anatomy=PARTICIPANTS[["subject"]].assign(Lhippo=[4.125, 4.2, 4.3], BDI=20),
    )
    assert list(site.participants.index) == ["12", "3", "7"]
    assert site.participants["diagnosis"].fillna("").tolist() == ["patient", "control", ""]
    np.testing.assert_array_equal(site.participants["age"], PARTICIPANTS["age"])
    np.testing.assert_allclose(site.series["a"], SCANS - SCANS.mean(1, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(site.series["b"], matrices, atol=1e-6)
    assert (site.connectivity_only, site.regions) == (("b",), {"a": tuple("uvwxyz"), "b": ()})
    assert (list(site.anatomy), site.anatomy.iloc[0, 0]) == (["Lhippo"], 4.125)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"participants": PARTICIPANTS.assign(Group=[1, 2, 1])}, "unknown diagnosis '1'"),
        ({"participants": PARTICIPANTS.drop(columns="subject")}, "no column participant_id"),
        ({"timeseries": {"a": SCANS[:2]}}, "2 scans for 3 participants"),
        ({"timeseries": {"a": {12: SCANS[0], 3: SCANS[1]}}}, "7 has no a time series"),
        ({"timeseries": {"a": SCANS[[0, 1, 0]][[0, 2, 1]]}}, "a duplicate of"),
        ({"timeseries": {"a": [*SCANS[:2], SCANS[2].T]}}, "too short"),
        ({"timeseries": None}, "no scans"),
        ({"regions": {"a": ["x"]}}, "6 columns for 1 region name"),
        ({"anatomy": pd.DataFrame({"n": [0, 1, 2], "ICV": 1e6})}, "row numbers"),
        ({"repetiton_time": 2}, "did you mean 'repetition_time'"),
    ],
)
def test_invalid_input_raises_the_same_errors_as_files(changes, message):
    with pytest.raises(LgmfError, match=message):
        build_site("clinic", **{"participants": PARTICIPANTS, "timeseries": {"a": SCANS}} | changes)


def test_documented_example_runs():
    documentation = (Path(__file__).parents[3] / "docs" / "data.md").read_text(encoding="utf-8")
    namespace = {}
    exec(documentation.split("```python")[1].split("```")[0], namespace)
    assert namespace["site"].participants["diagnosis"].tolist() == ["patient", "control"]

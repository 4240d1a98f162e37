"""Change one subject's cell or scan on disk: the site must stop, or stay within the sensitivity."""

import numpy as np
import pandas as pd
import pytest

from lgmf_client.dataset import LocalDataset
from lgmf_client.handlers import handle_query
from lgmf_client.handlers.context import QueryContext
from lgmf_core.cohort.reading import read_site
from lgmf_core.protocol import messages
from lgmf_core.protocol.envelope import ReplySchema
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.support.errors import LgmfError
from lgmf_server.aggregation.planning import build_validated_plan
from manual_coordinator import SITE_NAME, build_proposal, build_site_handler, send_query

SUBJECT_IDS = [f"sub-{number:07}" for number in range(100001, 100010)]
REGION_NAMES = ["Amygdala", "Caudate", "Insula", "Putamen", "Thalamus"]
PROPOSAL = build_proposal(
    site_count=1,
    model__name="linear",
    evaluation__split="none",
    task__column="cdr",
    task__positive="0.5",
    task__negative="0",
)
QUERIES = [
    messages.MeanConnectivityQuery(),
    messages.ParticipantsQuery(ranges=dict.fromkeys(messages.DEMOGRAPHIC_COLUMNS, (0, 2))),
]
SERIES = np.random.default_rng(0).normal(size=(len(SUBJECT_IDS), 60, len(REGION_NAMES)))
CORRELATIONS = [np.corrcoef((scan + scan[:, :1]).T) * (1 - np.eye(5)) for scan in SERIES]


@pytest.fixture(autouse=True)
def disable_cache(monkeypatch):
    monkeypatch.setenv("LGMF_CACHE", "off")


def write_participants(directory, **columns):
    """Write the cells unquoted. A short list of cells is padded with its last one."""
    columns = {"participant_id": SUBJECT_IDS, "cdr": ["0", "0,5"], "mean_fd": ["0.1"]} | columns
    rows = [
        [cells[min(row, len(cells) - 1)] for cells in columns.values()]
        for row in range(len(SUBJECT_IDS))
    ]
    (directory / "participants.tsv").write_text("\n".join(map("\t".join, [columns, *rows])))


def write_scan(directory, row, values, names=None, path="timeseries/toy/{}.tsv"):
    scan_path = directory / path.format(SUBJECT_IDS[row])
    scan_path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(values, columns=names).to_csv(scan_path, sep="\t", index=False, header=bool(names))


def write_series(directory, **options):
    write_participants(directory)
    for row, scan in enumerate(SERIES):
        write_scan(directory, row, scan, **options)


def read_variant(directory):
    """Return the site's description, replies and subjects, or None if it stops before the study."""
    dataset = LocalDataset({SITE_NAME: lambda: read_site(directory)})
    try:
        descriptions = dataset.describe_sites(PROPOSAL)
    except LgmfError:
        return None
    plan = build_validated_plan(PROPOSAL, descriptions).plan
    context = QueryContext(StageConfig(plan=plan, fold=plan.folds[0]), dataset, np.inf)
    replies = [ReplySchema.flatten_reply(handle_query(query, context))[1] for query in QUERIES]
    return descriptions, replies, context.subjects


def assert_neighbours(variants, changed_row=0):
    """Compare the `variants` that were accepted, which differ only in one subject's files."""
    (descriptions, replies, subjects), *others = filter(None, variants)
    expected = subjects.select_rows(subjects.table.index != SUBJECT_IDS[changed_row])
    for other_descriptions, other_replies, other_subjects in others:
        assert other_descriptions == descriptions
        for query, before, after in zip(QUERIES, replies, other_replies, strict=True):
            assert np.linalg.norm(after - before) <= query.sensitivity + 1e-6
        actual = other_subjects.select_rows(other_subjects.table.index != SUBJECT_IDS[changed_row])
        pd.testing.assert_frame_equal(actual.table, expected.table)
        np.testing.assert_array_equal(actual.blocks["toy/edges"], expected.blocks["toy/edges"])


@pytest.mark.parametrize(
    ("column", "other_cells", "settings"),
    [
        ("cdr", ["0", "0,5"], ""),
        ("mean_fd", ["1.234"], ""),
        ("mean_fd", ["1,234"], ""),
        ("mean_fd", ["0,5", "1,234"], "decimal: '.'"),
        ("mean_fd", ["0.5", "0.25", "1.234"], "decimal: ','"),
        ("mean_fd", ["+1"], "gaps: ['+1']"),
        ("notes", ["none", "none", "5' 11\"", "none"], ""),
    ],
)
def test_one_cell_changes_no_other_subject(tmp_path, column, other_cells, settings):
    write_series(tmp_path)
    (tmp_path / "site.yaml").write_text(settings)
    variants = []
    for cell in ["0,5", "0,5?", "0.5", "1,234.5", "1.234,5", "n/a", '"tall']:
        write_participants(tmp_path, **{column: [cell, *other_cells]})
        variants.append(read_variant(tmp_path))
    assert_neighbours(variants)


def test_label_with_decimal_comma_matches_either_spelling(tmp_path):
    write_series(tmp_path)
    write_participants(tmp_path, cdr=["0,5?", "0", "0.5", "0,5"])
    np.testing.assert_array_equal(read_variant(tmp_path)[2].labels, [np.nan, 0, *[1] * 7])


def test_one_matrix_does_not_set_the_scale_of_the_others(tmp_path):
    write_participants(tmp_path)
    for row, matrix in enumerate(CORRELATIONS):
        write_scan(tmp_path, row, matrix, path="connectivity/toy/{}.tsv")
    variants = []
    for diagonal in (0, 1, 3.8):
        matrix = CORRELATIONS[0] + diagonal * np.eye(5)
        write_scan(tmp_path, 0, matrix, path="connectivity/toy/{}.tsv")
        variants.append(read_variant(tmp_path))
    assert_neighbours(variants)


@pytest.mark.parametrize("minority_header", [REGION_NAMES[::-1], None])
def test_one_header_does_not_set_the_region_order_of_the_others(tmp_path, minority_header):
    write_series(tmp_path, names=REGION_NAMES)
    variants = []
    for row in range(len(SUBJECT_IDS)):  # Each step changes one more subject's file.
        write_scan(tmp_path, row, SERIES[row], minority_header)
        variants.append(read_variant(tmp_path))
        if row and (variants[-2] or variants[-1]):
            assert_neighbours(variants[-2:], changed_row=row)
    assert [row for row, variant in enumerate(variants) if not variant] == [3, 4]


@pytest.mark.parametrize(
    ("path", "added_path"),
    [
        ("timeseries/toy/{}.tsv", "timeseries/redo_ect/{}.tsv"),
        ("timeseries/toy/{}_task-faces.tsv", "timeseries/toy/{}_task-rest.tsv"),
    ],
)
def test_one_file_does_not_exclude_the_other_subjects(tmp_path, path, added_path):
    write_series(tmp_path, path=path)
    (tmp_path / "site.yaml").write_text("skip_without_scan: true")
    assert read_variant(tmp_path)
    write_scan(tmp_path, 0, SERIES[0] ** 3, path=added_path)
    with pytest.raises(LgmfError, match="would skip every other participant"):
        read_site(tmp_path)


def test_description_has_no_text_from_file_or_sheet_names(tmp_path):
    write_series(tmp_path)
    (tmp_path / "anatomy").mkdir()
    volumes = pd.DataFrame({"participant_id": SUBJECT_IDS, "Left-Caudate": np.arange(9) + 3500})
    volumes.to_csv(tmp_path / "anatomy/original.tsv", sep="\t", index=False)
    volumes[:2].assign(**{"Left-Caudate": [3000, 3100]}).to_excel(
        tmp_path / "anatomy/redo_sub-0100001_sub-0100002_ECT.xlsx",
        sheet_name="relapse",
        index=False,
    )
    site = build_site_handler(None, lambda: read_site(tmp_path))
    reply = send_query(site, build_proposal(), messages.SiteDescriptionQuery()).reply.tobytes()
    description = messages.SiteDescriptionReply.from_bytes(reply).sites[SITE_NAME]
    assert description.anatomy == ("table1:Left-Caudate", "table2:Left-Caudate")
    for text in (b"redo", b"0100001", b"ECT", b"relapse", b"original"):
        assert text not in reply

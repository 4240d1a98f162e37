"""Seeded property tests of the readers."""

import csv
from contextlib import suppress

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lgmf_core.cohort.formats.matrices import read_matrix
from lgmf_core.cohort.formats.numerals import parse_numbers
from lgmf_core.cohort.identifiers import ParticipantIndex
from lgmf_core.cohort.participants import read_participants
from lgmf_core.cohort.problems import Problems
from lgmf_core.cohort.site_file import SiteFile
from lgmf_core.support.errors import LgmfError

seeded_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
dialects = st.sampled_from([("\t", "."), (",", "."), (";", "."), (";", ","), ("\t", ",")])
numerals = st.from_regex(r"[0-9]{1,4}", fullmatch=True)


@seeded_settings
@given(
    shape=st.tuples(st.integers(5, 30), st.integers(2, 12)),
    exponent=st.integers(-6, 6),
    dialect=dialects | st.just(("  ", ".")),
    header=st.sampled_from([None, "{}", "#20{:02}", "Region_{}", "{}00.0"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_matrix_round_trips_through_any_text_format(
    tmp_path, shape, exponent, dialect, header, newline, encoding
):
    delimiter, decimal_mark = dialect
    values = np.random.default_rng(shape).normal(size=shape) * 10.0**exponent
    rows = [[header.format(column) for column in range(shape[1])]] if header else []
    rows += [[repr(value).replace(".", decimal_mark) for value in row] for row in values.tolist()]
    path = tmp_path / "scan.txt"
    path.write_text("\n".join(map(delimiter.join, rows)), encoding=encoding, newline=newline)
    np.testing.assert_allclose(read_matrix(path).values, values, rtol=1e-11)


@seeded_settings
@given(
    ages=st.dictionaries(numerals, st.integers(100, 9999), min_size=1, max_size=8),
    dialect=dialects,
    convert_case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from([[], [["Subject list"], []], [["Exported", "May"]]]),
    order=st.permutations(range(4)),
    note=st.sampled_from(["", "left; early", 'a "quiet", calm man', "two\nlines"]),
)
def test_participants_round_trip_through_any_text_format(
    tmp_path, ages, dialect, convert_case, title, order, note
):
    delimiter, decimal_mark = dialect
    rows = [[convert_case(name) for name in ("Subject ID", "Group", "Age (years)", "Notes")]]
    rows += [
        [subject, convert_case("mdd"), f"{age / 100}".replace(".", decimal_mark), note]
        for subject, age in ages.items()
    ]
    path = tmp_path / "participants.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        permuted_rows = [[row[column] for column in order] for row in rows]
        csv.writer(file, delimiter=delimiter).writerows([*title, *permuted_rows, [""] * 4])
    table = read_participants(path, SiteFile(), Problems()).table
    assert table["age"].to_dict() == {subject: age / 100 for subject, age in ages.items()}
    assert set(table["diagnosis"]) == {"patient"}


@seeded_settings
@given(
    numbers=st.sets(numerals, min_size=2, max_size=8),
    prefix=st.sampled_from(["sub-", "P", "NYU_", "S1-1-"]),
    name=st.sampled_from(["{}", "ROISignals_{}", "{}_ses-1_run-01_timeseries", "rest.{}.aal"]),
)
def test_file_name_matches_only_its_own_participant(numbers, prefix, name):
    unlisted_id, *listed_ids = sorted(prefix + number for number in numbers)
    participant_index = ParticipantIndex(listed_ids)
    assert participant_index.search_name(name.format(unlisted_id)) == []
    for listed_id in listed_ids:
        assert participant_index.search_name(name.format(listed_id)) == [listed_id]


@seeded_settings
@given(
    thousandths=st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5),
    separators=st.sampled_from([".,", ",.", ", ", ".'"]),
    has_grouping=st.booleans(),
)
def test_number_is_parsed_exactly_or_rejected(thousandths, separators, has_grouping):
    expected = np.array(thousandths) / 1000
    texts = [
        f"{value:{',' * has_grouping}.3f}".translate(str.maketrans(".,", separators))
        for value in expected
    ]
    values, unparsed_mask = parse_numbers(np.array(texts, dtype=object), (), None)
    np.testing.assert_array_equal(values[~unparsed_mask], expected[~unparsed_mask])
    declared_values, _ = parse_numbers(np.array(texts, dtype=object), (), separators[0])
    np.testing.assert_array_equal(declared_values, expected)


@settings(seeded_settings, max_examples=150)
@given(
    tokens=st.lists(
        st.sampled_from([*'\n\n\n\t\t,,; "#\0-é', "id", "age", "n/a", "1", "2.5", "3,5", "inf"]),
        max_size=30,
    ),
    suffix=st.sampled_from([".csv", ".csv", ".csv", ".xlsx", ".npy", ".mat"]),
)
def test_arbitrary_text_is_parsed_or_raises_lgmf_error(tmp_path, tokens, suffix):
    path = tmp_path / f"arbitrary{suffix}"
    path.write_text("".join(tokens), encoding="utf-8")
    with suppress(LgmfError):
        assert read_matrix(path).values.ndim == 2
    with suppress(LgmfError):
        assert read_participants(path, SiteFile(), Problems()).table.index.is_unique

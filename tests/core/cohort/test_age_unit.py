import pytest

from lgmf_core.support.errors import LgmfError


@pytest.mark.parametrize(
    "ages",
    [
        [78, 96, 108, 150, 200, 469],
        [72, 80, 91, 99, 104, 110],
        [300, "", "", "", "", ""],
        [1985, 1990, 1971, 2001, 1964, 1999],
    ],
)
def test_ages_that_are_not_in_years_are_an_error(disk_site, ages):
    disk_site.write_table(disk_site.read_table().assign(age=ages))
    with pytest.raises(LgmfError, match="age is not in years, and may be in months"):
        disk_site.read_site()


@pytest.mark.parametrize(
    "ages", [[70, 85, 93, 101, 888, 999], [20, 31, 45, 52, 250, 998], [70, 999, 999, 999, 999, 999]]
)
def test_high_ages_codes_and_typing_errors_are_not_months(disk_site, ages):
    disk_site.write_table(disk_site.read_table().assign(age=ages))
    assert disk_site.read_site().participants["age"].iloc[0] == ages[0]

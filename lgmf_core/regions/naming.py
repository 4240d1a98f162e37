"""Name a model's inputs for reports: the regions of atlases, and families of anatomical features.

A region's name and position come from the first source that applies: the user's label table, a
bundled table (AAL or Schaefer), the header of the time series, or the column number.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from lgmf_core.cohort.readers.radiomics import FAMILY
from lgmf_core.regions.atlas import Atlas, Region, read_label_table
from lgmf_core.support.errors import LgmfError

type Regions = tuple[Region, ...]

SCHAEFER_CREDIT = "Schaefer names and positions: Schaefer et al. 2018, CBIG."
ATLAS_CREDITS = {
    "aal": "AAL names and positions: Tzourio-Mazoyer et al. 2002.",
    "schaefer100": SCHAEFER_CREDIT,
    "schaefer400": SCHAEFER_CREDIT,
}
# The same parcels come in a 7-network and a 17-network order, so the count is not enough.
SEVEN_NETWORK_PATTERN = re.compile(r"schaefer.*(?<!1)7[-_]?n", re.IGNORECASE)
RADIOMIC_MEASURE_PATTERN = re.compile(rf"(?<![^_])(?:{FAMILY})_.+", re.IGNORECASE)


def resolve_regions(
    atlases: Mapping[str, Atlas], label_tables: Mapping[str, Regions]
) -> dict[str, Regions]:
    """Return each atlas's regions in column order.

    Args:
        atlases: The atlases to resolve, by name.
        label_tables: The user's label tables, by atlas name.

    Raises:
        LgmfError: If a label table is for an unknown atlas, or matches neither its atlas's headers
            nor its region count.
    """
    if unknown_atlases := sorted(set(label_tables) - set(atlases)):
        raise LgmfError(
            f"There is a label table for {unknown_atlases[0]!r}, but the atlases are "
            f"{', '.join(atlases)}. Correct its name."
        )
    return {
        name: _resolve_atlas_regions(name, atlas, label_tables.get(name))
        for name, atlas in atlases.items()
    }


def get_atlas_citations(regions: Mapping[str, Regions]) -> str | None:
    """Return the citations of the bundled tables that `regions` use, or None."""
    citations = (
        credit
        for table_name, credit in ATLAS_CREDITS.items()
        if any(
            atlas_regions[0] in load_bundled_regions(table_name)
            for atlas_regions in regions.values()
        )
    )
    return " ".join(dict.fromkeys(citations)) or None


@functools.cache
def load_bundled_regions(table_name: str) -> Regions:
    """Read the bundled label table `table_name`, a key of `ATLAS_CREDITS`."""
    return read_label_table(Path(__file__).with_name(f"{table_name}.tsv"))


def group_anatomy_features(features: Sequence[str]) -> dict[str, list[int]]:
    """Return the column indices of each feature family, by family name.

    A family is one radiomic measure over all tissues and filtered images, or one other feature.
    """
    families: dict[str, list[int]] = {}
    for column, feature in enumerate(features):
        measure = RADIOMIC_MEASURE_PATTERN.search(feature)
        families.setdefault(measure[0] if measure else feature, []).append(column)
    return families


def _resolve_atlas_regions(name: str, atlas: Atlas, table: Regions | None) -> Regions:
    if table:
        if regions := _match_headers(atlas.region_names, table):
            return regions
        if len(table) != atlas.region_count:
            raise LgmfError(
                f"The label table of {name} has {len(table)} rows, but its time series have "
                f"{atlas.region_count} regions. List each region once, in the order of the columns."
            )
        return table
    if regions := _match_aal(name, atlas) or _match_schaefer(name, atlas):
        return regions
    headers = atlas.region_names or [str(column + 1) for column in range(atlas.region_count)]
    return tuple(
        Region(name=f"{name} {header}" if header.isdigit() else header) for header in headers
    )


def _match_aal(name: str, atlas: Atlas) -> Regions:
    if "aal" not in name.casefold():
        return ()
    table = load_bundled_regions("aal")
    is_complete = atlas.region_count == len(table) and _is_column_numbering(atlas.region_names)
    return table if is_complete else _match_headers(atlas.region_names, table)


def _match_schaefer(name: str, atlas: Atlas) -> Regions:
    """Match only a complete atlas, since different resolutions reuse parcel names."""
    if f"schaefer{atlas.region_count}" not in ATLAS_CREDITS:
        return ()
    table = load_bundled_regions(f"schaefer{atlas.region_count}")
    if _is_column_numbering(atlas.region_names):
        return table if SEVEN_NETWORK_PATTERN.search(name) else ()
    headers = [
        re.sub(r"^(Schaefer2018_)?(7Networks_)?", "7Networks_", header)
        for header in atlas.region_names
    ]
    return _match_headers(headers, table)


def _match_headers(headers: Sequence[str], table: Regions) -> Regions:
    """Return the region of each header, or () unless `table` has all of them."""
    region_by_header = {key: region for region in table for key in (region.code, region.name)}
    return (
        tuple(region_by_header[header] for header in headers)
        if set(headers) <= set(region_by_header)
        else ()
    )


def _is_column_numbering(headers: Sequence[str]) -> bool:
    """Return whether `headers` is empty, or consecutive integers from 0 or 1."""
    return any(
        all(header == str(number) for number, header in enumerate(headers, start))
        for start in (0, 1)
    )

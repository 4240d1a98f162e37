"""Descriptions of atlases and their regions, and the reader of label tables.

An `Atlas` is what a site's time series show: a region count and any column headers. A label table
gives each `Region` a name and, optionally, a code, a position and a network.
"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, SerializerFunctionWrapHandler, field_validator, model_serializer

from lgmf_core.cohort.aliases import MISSING_VALUE_TOKENS, normalise_header
from lgmf_core.cohort.formats.filesystem import MEGABYTE
from lgmf_core.cohort.formats.numerals import parse_numbers
from lgmf_core.cohort.formats.tables import read_tables
from lgmf_core.cohort.problems import Problems, Severity
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import Record
from lgmf_core.support.settings import Settings

# Each column's normalised headers, in order of priority. CBIG's axes are R, A and S.
LABEL_TABLE_ALIASES = {
    "name": ("name", "roiname", "label", "region"),
    "code": ("code", "index", "id", "roilabel"),
    "network": ("network", "networklabel"),
    "x": ("x", "r"),
    "y": ("y", "a"),
    "z": ("z", "s"),
}
# The seven networks of Yeo et al. (2011), in their order, each with its common abbreviations.
YEO_NETWORK_ALIASES = {
    "visual": ("vis", "vn"),
    "somatomotor": ("sommot", "sensorimotor", "smn"),
    "dorsal_attention": ("dorsattn", "dan"),
    "ventral_attention": ("salventattn", "salienceventralattention", "salience", "van"),
    "limbic": ("lim",),
    "frontoparietal": ("cont", "control", "frontoparietalcontrol", "fpn"),
    "default": ("defaultmode", "dmn"),
}


class Atlas(Record):
    """An atlas as the sites' time series show it.

    Attributes:
        region_count: The number of columns.
        region_names: The column headers, or () if the files have none.
    """

    region_count: Annotated[int, Field(alias="size")]
    region_names: Annotated[tuple[str, ...], Field(alias="regions")] = ()


class Region(Settings):
    """One row of a label table.

    Attributes:
        name: The display name.
        code: An alternative to `name` in the header of a time series.
        position: The MNI coordinates, in millimetres.
        network: A key of `YEO_NETWORK_ALIASES`, or None for other regions, such as the cerebellum.
    """

    name: str
    code: str | None = None
    position: tuple[float, float, float] | None = None
    network: str | None = None

    @field_validator("network")
    @classmethod
    def _normalise_network(cls, network: str | None) -> str | None:
        key = normalise_header(network or "").removesuffix("network")
        return next(
            (
                name
                for name, short_forms in YEO_NETWORK_ALIASES.items()
                if key in (normalise_header(name), *short_forms)
            ),
            None,
        )

    @model_serializer(mode="wrap")
    def _omit_missing_network(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Keep `Plan.id` stable: it hashes the regions, and ledgers are keyed by it."""
        return {key: value for key, value in serialise(self).items() if key != "network" or value}


def read_label_table(path: Path) -> tuple[Region, ...]:
    """Read one region from each row of the table at `path`.

    Raises:
        LgmfError: If the file is unreadable, or a row lacks a name or has an invalid position.
    """
    if not path.is_file():
        raise LgmfError(f"{path}: no such label table. Correct the path.")
    problems = Problems()
    table = read_tables(
        path, lambda cell: normalise_header(cell) in LABEL_TABLE_ALIASES["name"], MEGABYTE, problems
    )[0]
    if errors := problems.filter_by_severity(Severity.ERROR):
        raise LgmfError(str(errors[0]))
    header = [normalise_header(cell) for cell in table.header]
    columns = {
        column: table.cells[:, header.index(alias)]
        for column, aliases in LABEL_TABLE_ALIASES.items()
        for alias in reversed(aliases)
        if alias in header
    }
    if "name" not in columns or not len(table.cells):
        raise LgmfError(
            f"{path}: no regions found. Give it a `name` column and, optionally, `x`, `y` and `z`."
        )
    has_coordinates = "x" in header or {"r", "a", "s"} <= set(header)
    empty_column = np.full(len(table.cells), "", dtype=object)
    coordinates = np.column_stack(
        [columns.get(axis, empty_column) if has_coordinates else empty_column for axis in "xyz"]
    )
    positions, unparsed_mask = parse_numbers(coordinates, MISSING_VALUE_TOKENS, None)
    regions = []
    for row, (name, position) in enumerate(zip(columns["name"], positions, strict=True)):
        if not name or unparsed_mask[row].any() or 0 < np.isnan(position).sum() < 3:
            raise LgmfError(
                f"{table.format_location(row)}: invalid region with name {name!r} and position "
                f"({', '.join(coordinates[row])}). Give a name, and three numbers or none."
            )
        regions.append(
            Region(
                name=name,
                code=columns["code"][row].removesuffix(".0") if "code" in columns else None,
                position=None if np.isnan(position).all() else tuple(position.tolist()),
                network=columns.get("network", empty_column)[row],
            )
        )
    return tuple(regions)

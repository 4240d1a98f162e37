"""Read BIDS JSON sidecars of scans and tables, and parse the `Levels` of a table's columns."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lgmf_core.cohort.aliases import normalise_header
from lgmf_core.cohort.formats.filesystem import MAX_SIDECAR_BYTES, read_text
from lgmf_core.cohort.problems import Problems, UnusableFileError

# Words that do not affect which label a level's description denotes.
STOP_WORDS = re.compile(
    r"\b(an?|the|with|of|group|subjects?|participants?|volunteers?|individuals?|persons?|people"
    r"|adults?|diagnosed|diagnosis|current|unipolar|matched|comparison)\b"
)


def read_sidecar(path: Path, problems: Problems) -> dict[str, Any]:
    """Return the JSON object at `path`. If it is unreadable, report that and return {}."""
    try:
        return dict(json.loads(read_text(path, MAX_SIDECAR_BYTES)))
    except ValueError, TypeError, RecursionError, UnusableFileError:
        cause = "not readable as JSON, so it is ignored"
        problems.add_exclusion(path, cause, "Copy the sidecar again")
        return {}


def parse_levels(
    sidecar: dict[str, Any], header: str, aliases: Mapping[str, str | None]
) -> dict[str, str]:
    """Map a column's codes to canonical labels, using the descriptions in its `Levels`.

    A code is mapped only if its description consists of stop words and aliases of one label. So
    "patients with depression" maps to patient, and "remitted depression" is left to site.yaml.

    Args:
        sidecar: The table's sidecar.
        header: The column's name.
        aliases: The canonical label of each normalised spelling.
    """
    column = next(
        (
            entry
            for name, entry in sidecar.items()
            if normalise_header(name) == normalise_header(header)
        ),
        None,
    )
    levels = column.get("Levels") if isinstance(column, dict) else None
    labels_by_code = {}
    for code, level in levels.items() if isinstance(levels, dict) else ():
        description = str(level.get("Description", "") if isinstance(level, dict) else level)
        remainder, labels = normalise_header(STOP_WORDS.sub("", description.casefold())), set()
        while alias := max(filter(remainder.startswith, aliases), key=len, default=""):
            remainder = remainder.removeprefix(alias)
            labels.add(aliases[alias])
        if not remainder and len(labels) == 1 and (label := labels.pop()):
            labels_by_code[code] = label
    return labels_by_code

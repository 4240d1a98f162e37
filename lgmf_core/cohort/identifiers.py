"""Match file names and table cells to participant identifiers.

Names are compared as sequences of digit and letter tokens, so sub-1 never matches sub-10.
"""

import re
from collections.abc import Iterable
from unicodedata import normalize

type IdentifierKey = tuple[str, ...]

TOKEN = re.compile(r"\d+|[^\W\d_]+")
SUBJECT_PREFIX = re.compile(r"(?<![^\W_])sub(?:[-_]|(?=\d))")
# Some studies put a run's number or phase-encoding direction in `task` or `acq`.
RUN_MARKER = re.compile(
    r"(?<![^\W_])(?:(?:ses|dir)-[^\W_]+|(?:run|session|ses)[-_]?\d+"
    r"|(?:task-)?rest(?:ing(?:state)?)?\d*_?(?:AP|PA|LR|RL)\d*|task-rest\d+|acq-(?:AP|PA|LR|RL))"
    r"(?![^\W_])",
    re.IGNORECASE,
)


def _fold_case(text: str) -> str:
    """Case-fold in Unicode form NFC, because macOS stores file names decomposed."""
    return normalize("NFC", text).casefold()


def normalise_identifier(identifier: str) -> IdentifierKey:
    """Tokenise `identifier` without case, punctuation or the BIDS prefix. Leading zeros stay."""
    tokens = TOKEN.findall(_fold_case(identifier))
    return tuple(tokens[1:] if len(tokens) > 1 and tokens[0] == "sub" else tokens)


def get_subject_key(identifier: str) -> IdentifierKey:
    """Normalise `identifier` without run and session markers, so a subject's runs share a key."""
    return normalise_identifier(RUN_MARKER.sub("", identifier)) or normalise_identifier(identifier)


class ParticipantIndex:
    """A site's participant identifiers, indexed by subject key."""

    def __init__(self, identifiers: Iterable[str]) -> None:
        self._by_key = {get_subject_key(identifier): identifier for identifier in identifiers}
        self._max_key_length = max(map(len, self._by_key), default=0)

    def match_exactly(self, name: str) -> list[str]:
        """Return the identifier whose subject key equals that of `name`, or an empty list."""
        return [identifier] if (identifier := self._by_key.get(get_subject_key(name))) else []

    def search_name(self, name: str) -> list[str]:
        """Return the identifiers that occur in `name`. More than one means an ambiguous name."""
        # Run markers are removed, so that run-1 does not match participant 1.
        return self.match_exactly(name) or self._search_tokens(
            RUN_MARKER.sub("_", _fold_case(name))
        )

    def _search_tokens(self, name: str) -> list[str]:
        tokens = list(TOKEN.finditer(name))
        label_starts = {prefix.end() for prefix in SUBJECT_PREFIX.finditer(name)}
        delimited_matches: dict[tuple[int, int], str] = {}
        embedded_matches: dict[tuple[int, int], str] = {}
        for first, token in enumerate(tokens):
            for stop in range(first + 1, min(first + self._max_key_length, len(tokens)) + 1):
                key = tuple(token[0] for token in tokens[first:stop])
                start, end = token.start(), tokens[stop - 1].end()
                is_delimited = not (
                    name[start - 1 : start].isalnum() or name[end : end + 1].isalnum()
                )
                # If the name has a `sub-` prefix, only the complete label after it can match.
                is_labelled = any(start <= label_start < end for label_start in label_starts)
                if label_starts and (not is_labelled or name[end : end + 1].isalnum()):
                    continue
                if participant := self._get_identifier(key):
                    matches = (
                        delimited_matches if is_delimited or label_starts else embedded_matches
                    )
                    matches[start, end] = participant
        return _drop_nested_matches(delimited_matches or embedded_matches)

    def _get_identifier(self, key: IdentifierKey) -> str | None:
        if key in self._by_key:
            return self._by_key[key]
        # Spreadsheets strip leading zeros from numbers: ABIDE's 50003 has the file Pitt_0050003.
        unpadded = self._by_key.get((key[0].lstrip("0"),)) if len(key) == 1 else None
        return unpadded if unpadded and unpadded.isdigit() else None


def _drop_nested_matches(matches: dict[tuple[int, int], str]) -> list[str]:
    """Drop each match whose span lies within another's, as A1 lies within A1_b."""
    return sorted(
        {
            participant
            for span, participant in matches.items()
            if not any(
                other != span and other[0] <= span[0] and span[1] <= other[1] for other in matches
            )
        }
    )

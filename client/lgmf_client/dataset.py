"""A node's local data: one site's or, in a pooled comparison, every site's."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from typing import Any, Self

import pandas as pd
import torch

from lgmf_core.cohort.fingerprints import Fingerprint, compute_fingerprints
from lgmf_core.cohort.identifiers import IdentifierKey, get_subject_key
from lgmf_core.cohort.reading import read_site
from lgmf_core.cohort.site_data import WITHDRAWN_REASON, ExclusionReason, SiteData
from lgmf_core.cohort.site_file import read_withdrawn_ids
from lgmf_core.features.preprocessing import select_device
from lgmf_core.features.splits import MAX_FOLDS, pin_splits
from lgmf_core.features.subjects import Subjects, extract_features, require_task_column
from lgmf_core.protocol.messages import SiteDescription
from lgmf_core.protocol.plan import Plan
from lgmf_core.regions.atlas import Atlas
from lgmf_core.study import Split
from lgmf_core.support.errors import LgmfError

FOLD_NAME_PATTERN = re.compile(r"(?i)(?:fold\W?_?)?(?:([0-9]{1,2})(?:\.0)?|([a-z]))", re.ASCII)


class LocalDataset:
    """Loads each site's files on first use, and retains only the extracted features.

    Attributes:
        exclusion_counts: By reason, the number of listed participants who are not subjects.
        confirmed_checks: By site, the checks that its site.yaml turns off.
        listed_ids: By site, the identifiers of all participants in its public count.
        read_withdrawn_ids: Returns the participants who are withdrawn now, as the site spells them.
        withdrawn_ids: The participants who were withdrawn when the features were extracted.
        subject_digests: By identifier, the SHA-256 of each subject's part of `compute_digest`.
        fingerprints: By site and identifier, the fingerprints of the plan's first atlas.
    """

    def __init__(
        self,
        loaders: Mapping[str, Callable[[], SiteData]],
        device: torch.device | None = None,
        read_withdrawn_ids: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._loaders, self.read_withdrawn_ids = loaders, read_withdrawn_ids
        self.device = device or select_device()
        self._raw_sites: dict[str, SiteData] = {}
        self._extracted: tuple[str, Subjects] | None = None  # With the identifier of their plan.
        self._digest = ""
        self._states: dict[bytes, Any] = {}
        self.exclusion_counts: Counter[str] = Counter()
        self.confirmed_checks: dict[str, tuple[str, ...]] = {}
        self.listed_ids: dict[str, list[str]] = {}
        self.fingerprints: dict[str, dict[str, Fingerprint]] = {}
        self.withdrawn_ids: set[str] = set()
        self.subject_digests: dict[str, str] = {}
        self._unread_keys: set[IdentifierKey] = set()  # Withdrawn or excluded by name.

    @classmethod
    def from_directory(cls, directory: Path, name: str) -> Self:
        """Return the dataset of one site, which follows later withdrawals in its site.yaml."""
        return cls(
            {name: partial(read_site, directory, name=name)},
            read_withdrawn_ids=partial(read_withdrawn_ids, directory),
        )

    @property
    def site_names(self) -> list[str]:
        return list(self._loaders)

    def load_sites(self) -> dict[str, SiteData]:
        """Return each site's raw data, which stays cached until its features are extracted."""
        self._raw_sites = self._raw_sites or {name: self._load_site(name) for name in self._loaders}
        return self._raw_sites

    def unload_if_withdrawn(self) -> bool:
        """Discard all loaded data if it predates a withdrawal, and return whether it did."""
        if set(map(get_subject_key, self.read_withdrawn_ids())) <= self._unread_keys:
            return False
        self._raw_sites, self._extracted, self._states = {}, None, {}
        self.fingerprints, self.subject_digests = {}, {}
        return True

    def describe_sites(self, plan: Plan) -> dict[str, SiteDescription]:
        """Reload the files, which may have been corrected, and return each site's metadata."""
        self._raw_sites, self._extracted = {}, None
        return {name: _describe_site(site, plan) for name, site in self.load_sites().items()}

    def get_subjects(self, plan: Plan) -> Subjects:
        """Return the subjects of all local sites, extracting their features once per plan."""
        if self._extracted is None or self._extracted[0] != plan.id:
            parts, self._digest, self.exclusion_counts, self._states = [], "", Counter(), {}
            self.withdrawn_ids = set()
            for name in self._loaders:
                site = (
                    self._raw_sites.pop(name) if name in self._raw_sites else self._load_site(name)
                )
                self.confirmed_checks[name] = site.confirmed_checks
                reasons = site.exclusions["reason"]
                self.withdrawn_ids.update(reasons.index[reasons == WITHDRAWN_REASON])
                self.exclusion_counts.update(
                    ExclusionReason.BY_NAME if reason == WITHDRAWN_REASON else reason
                    for reason in reasons
                )
                excluded_ids = reasons.index[reasons != ExclusionReason.BY_NAME]
                self.listed_ids[name] = sorted([*site.participants.index, *excluded_ids])
                self.fingerprints[name] = compute_fingerprints(
                    site, next(iter(plan.layout.atlases))
                )
                participants = site.participants.assign(fold=normalise_fold_names(site, plan))
                site = replace(site, participants=participants)
                parts.append(extract_features(site, plan.study, plan.layout, name))
            self._extracted = plan.id, Subjects.from_parts(parts)
        return self._extracted[1]

    def pin_splits(self, plan: Plan, codes: Mapping[str, str]) -> None:
        """Fix each subject's splits to the `codes` of `encode_splits`, until files are reloaded."""
        self._extracted = plan.id, pin_splits(self.get_subjects(plan), plan.folds, codes)

    def get_cached_state[State](self, key: bytes, factory: Callable[[], State]) -> State:
        """Return state that is cached across stages, until `key` changes or files are reloaded."""
        if key not in self._states:
            self._states = {key: factory()}
        state: State = self._states[key]
        return state

    def compute_digest(self, plan: Plan) -> str:
        """Extract the features, and return the SHA-256 of exactly the data that they came from."""
        if not self._digest or not self._extracted or self._extracted[0] != plan.id:
            digest, self._extracted, self.subject_digests = hashlib.sha256(), None, {}
            for site in self.load_sites().values():
                self.subject_digests |= _compute_subject_digests(site, plan)
                for content in _serialise_site(site, plan):
                    digest.update(b"%d/" % len(content) + content)
            self.get_subjects(plan)
            self._digest = digest.hexdigest()
        return self._digest

    def _load_site(self, name: str) -> SiteData:
        site = self._loaders[name]()
        reasons = site.exclusions["reason"]
        unread_ids = reasons.index[reasons.isin([WITHDRAWN_REASON, ExclusionReason.BY_NAME])]
        self._unread_keys = set(map(get_subject_key, unread_ids))
        return site


def normalise_fold_names(site: SiteData, plan: Plan) -> pd.Series:
    """Return the `fold` column with canonical names, such as "1" for "Fold_01".

    Under DP the folds cannot be counted exactly, so they are taken modulo `evaluation.folds`.

    Raises:
        LgmfError: If a cross-validated study finds a value that is not a fold name, or too many.
    """
    raw_names, evaluation = site.participants["fold"], plan.study.evaluation
    if evaluation.split != Split.CV:
        return raw_names
    matches = {value: FOLD_NAME_PATTERN.fullmatch(value) for value in raw_names.dropna().unique()}
    if len(matches) > MAX_FOLDS or not all(matches.values()):
        raise LgmfError(
            f"{site.name}: the participants table's `fold` column does not hold folds. Use at "
            f"most {MAX_FOLDS} distinct numbers below 100 or single letters, or remove the column."
        )

    def format_name(digits: str | None, letter: str) -> str:
        number = int(digits) if digits else ascii_lowercase.index(letter.lower()) + 1
        if plan.budget:
            return str((number - 1) % evaluation.folds + 1)
        return str(number) if digits else letter.lower()

    return raw_names.map(
        {value: format_name(*match.groups()) for value, match in matches.items() if match}
    )


def _describe_site(site: SiteData, plan: Plan) -> SiteDescription:
    """Return only the metadata that the study needs, and no subject's values."""
    study = plan.study
    require_task_column(site, study)
    normalise_fold_names(site, plan)  # Fail early on an invalid `fold` column.
    has_folds = study.evaluation.split == Split.CV and site.has_folds
    headers = {name.casefold() for name in site.participants}
    atlases = study.data.atlases or site.series
    return SiteDescription(
        subject_count=site.public_subject_count,
        atlases={
            name: Atlas(region_count=scans[0].shape[1], region_names=site.regions[name])
            for name, scans in site.series.items()
            if name in atlases
        },
        anatomy=tuple(site.anatomy.columns) if study.data.anatomy != "off" else (),
        has_t1=study.has_brain_age and site.has_t1,
        connectivity_only=tuple(name for name in site.connectivity_only if name in atlases),
        columns=tuple(name for name in study.reported_columns if name.casefold() in headers),
        folds=tuple(str(1 + fold) for fold in range(study.evaluation.folds * has_folds)),
        denoising=site.denoising,
        is_synthetic=site.synthetic,
    )


def _compute_subject_digests(site: SiteData, plan: Plan) -> dict[str, str]:
    """Missing cells are skipped, since a column may exist only because of another subject."""
    anatomy, digests = site.select_anatomy(plan.layout.anatomy).to_numpy(float), {}
    repetition_times = site.repetition_times
    for row, (participant_id, cells) in enumerate(site.participants.to_dict("index").items()):
        values = sorted((str(name), str(cell)) for name, cell in cells.items() if pd.notna(cell))
        digest = hashlib.sha256(
            repr((values, anatomy[row].tolist(), repetition_times[row])).encode()
        )
        for atlas in plan.layout.atlases:
            digest.update(site.series[atlas][row].tobytes())
        if plan.study.has_brain_age and participant_id in site.t1_paths:
            digest.update(site.t1_paths[str(participant_id)].read_bytes())
        digests[str(participant_id)] = digest.hexdigest()
    return digests


def _serialise_site(site: SiteData, plan: Plan) -> Iterator[bytes]:
    yield site.participants.to_csv().encode()
    yield site.select_anatomy(plan.layout.anatomy).to_csv().encode()
    yield repr(site.repetition_time).encode()
    for atlas in plan.layout.atlases:
        yield from (scan.tobytes() for scan in site.series[atlas])
    for participant_id, path in sorted(site.t1_paths.items()) if plan.study.has_brain_age else ():
        yield participant_id.encode() + path.read_bytes()

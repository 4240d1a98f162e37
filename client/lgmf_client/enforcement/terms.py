"""The terms that consent covers: the study's settings, its sites and their keys."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from lgmf_core.privacy.secure_aggregation.identity import (
    PublicIdentity,
    compute_roster_code,
    compute_short_digest,
)
from lgmf_core.protocol.plan import Plan
from lgmf_core.study import Study


@dataclass(frozen=True)
class StudyTerms:
    """`sites` maps every site, including this one, to its fingerprint, or None until it enrols."""

    study: Study
    sites: dict[str, str | None]

    @classmethod
    def from_study(cls, study: Study, identities: Mapping[str, PublicIdentity | None]) -> Self:
        sites = {
            name: identity.fingerprint if identity else None
            for name, identity in sorted(identities.items())
        }
        return cls(study, sites)

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        identities = {identity.name: identity for identity in plan.public_identities}
        return cls.from_study(plan.requested_study, identities)

    @cached_property
    def plan(self) -> Plan:
        """An unvalidated proposal with the sites' names but no keys, as some may not exist yet."""
        identities = tuple(PublicIdentity.model_construct(name=name) for name in self.sites)  # type: ignore[call-arg]
        return Plan.model_construct(
            run_id="", requested_study=self.study, public_identities=identities
        )

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprints of the sites that have enrolled."""
        return {name: fingerprint for name, fingerprint in self.sites.items() if fingerprint}

    @property
    def roster_code(self) -> str | None:
        """The digest of all names and keys, or None until every site has enrolled."""
        return compute_roster_code(self.fingerprints) if all(self.sites.values()) else None

    def compute_digest(self, repeat_index: int = 0) -> str:
        """Hash the settings and the site names, which determine the quorum, but not the keys."""
        content = [self.study.model_dump(mode="json"), sorted(self.sites), repeat_index]
        return compute_short_digest(json.dumps(content, sort_keys=True).encode())

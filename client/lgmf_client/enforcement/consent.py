"""The administrator's consent, which every study and every later change to its terms requires."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from lgmf_client.enforcement.disclosure import (
    build_disclosure,
    build_roster_section,
    format_sections,
)
from lgmf_client.enforcement.key_pins import pin_partner_keys, read_key_pins
from lgmf_client.enforcement.policy import Policy
from lgmf_client.enforcement.terms import StudyTerms
from lgmf_core.protocol.forecast import build_forecast
from lgmf_core.protocol.plan import Plan
from lgmf_core.support.errors import LgmfError, RefusedError
from lgmf_core.support.serialisation import StoredFile


class ConsentRecord(StoredFile):
    """The terms that the site last approved.

    Attributes:
        plan_id: The plan that began under these terms. Any other plan would have a new budget, so
            it needs new consent.
        results_directory: The finished study's results, relative to the state directory.
        used_digests: Every digest of terms under which a plan has begun.
    """

    description = "a record of consent"
    remedy = "Delete it; `join` will show the study again."

    version: Literal[1, 2] = 2  # type: ignore[assignment]
    study_id: str = ""
    study: dict[str, Any] = Field(default_factory=dict)
    digest: str = ""
    fingerprints: Annotated[dict[str, str], Field(alias="keys")] = Field(default_factory=dict)
    plan_id: Annotated[str | None, Field(alias="run")] = None
    results_directory: Annotated[Path | None, Field(alias="results")] = None
    used_digests: Annotated[list[str], Field(alias="used")] = Field(default_factory=list)


@dataclass(frozen=True)
class ApprovalOptions:
    """The ways in which the administrator can approve terms.

    Attributes:
        auto_approve: `--yes`. It covers neither a changed key nor a site added after `join` began.
        approval_code: `--approve`: the terms' digest, optionally followed by "/" and a roster code.
        confirm_prompt: Asks a yes-or-no question, or None without a terminal.
        show_text: Displays the terms.
    """

    auto_approve: bool = False
    approval_code: str = ""
    confirm_prompt: Callable[[str], bool] | None = None
    show_text: Callable[[str], None] = lambda text: None


class ConsentManager:
    """One site's consent in one federation, stored with its key pins in `directory`."""

    def __init__(self, site_name: str, directory: Path, options: ApprovalOptions) -> None:
        self._site_name, self._options = site_name, options
        self._path, self._pins_path = directory / "consent.json", directory / "partners.json"
        self.record = ConsentRecord.read(self._path) if self._path.exists() else ConsentRecord()
        self.study_id = self.record.study_id
        self._expected_sites: set[str] | None = None
        self._shown_text = ""

    def build_approval_code(self, terms: StudyTerms) -> str:
        """Return the argument of `--approve` that approves `terms`."""
        return "/".join(filter(None, [self._find_unused_digest(terms), terms.roster_code]))

    def approve_terms(
        self, terms: StudyTerms, policy: Policy, spent_mu_squared: float, plan_id: str | None = None
    ) -> bool:
        """Display `terms` and record their approval, unless they are already approved.

        Args:
            terms: The settings, sites and keys to approve.
            policy: The site's policy, whose `partners` may vouch for a key or a name.
            spent_mu_squared: The μ² of the site's other studies, which is displayed.
            plan_id: The validated plan's ID, or None for a proposal.

        Returns:
            Whether the terms were new.

        Raises:
            RefusedError: They are not approved, and there is no terminal in which to ask.
            LgmfError: The administrator declined.
        """
        record = self.record
        if self._expected_sites is None:
            self._expected_sites = set(terms.sites)
        is_same_plan = not plan_id or record.plan_id in (None, plan_id)
        repeat_indices = range(len(record.used_digests) + 1)
        is_same_study = (
            is_same_plan
            and record.study_id == self.study_id
            and any(terms.compute_digest(index) == record.digest for index in repeat_indices)
        )
        if is_same_study and terms.fingerprints.items() <= record.fingerprints.items():
            return False
        digest = record.digest if is_same_study else self._find_unused_digest(terms)
        sections = (
            build_roster_section(terms)
            if is_same_study
            else build_disclosure(terms, self._site_name, policy, spent_mu_squared)
        )
        known_keys = read_key_pins(self._pins_path) | record.fingerprints
        key_changes = [
            f"{name} has changed its key to {key}."
            for name, key in terms.fingerprints.items()
            if known_keys.get(name, key) != key
            and key not in policy.partners
            and name != self._site_name
        ]
        additions = [
            f"{name} was added after `join` started."
            for name, key in terms.sites.items()
            if name not in {*self._expected_sites, *known_keys}
            and not {name, key} & {*policy.partners}
        ]
        sections |= {"Changes": key_changes + additions} if key_changes or additions else {}
        if (text := format_sections(sections)) != self._shown_text:
            self._options.show_text(text)
            self._shown_text = text
        self._require_approval(terms, digest, is_same_study, key_changes, additions)
        if not is_same_study:
            record.plan_id = record.results_directory = None
        record.version, record.study_id, record.digest = 2, self.study_id, digest
        record.study, record.fingerprints = terms.study.model_dump(mode="json"), terms.fingerprints
        self._shown_text = ""
        self._expected_sites |= terms.sites.keys()
        record.write(self._path)
        return True

    def approve_plan(self, plan: Plan, policy: Policy, spent_mu_squared: float) -> None:
        """Require consent to `plan` itself, whatever was shown before, and pin its partners' keys.

        Raises:
            RefusedError: The plan or a partner's key is not approved.
            LgmfError: The administrator declined.
        """
        terms = StudyTerms.from_plan(plan)
        if plan.budget and plan.model_count > terms.plan.model_count:
            raise RefusedError(
                f"the plan has more models ({plan.model_count}) than the study's settings imply "
                f"({terms.plan.model_count})."
            )
        partners = [site for site in plan.public_identities if site.name != self._site_name]
        policy.check_partners(partners, read_key_pins(self._pins_path))
        self.approve_terms(terms, policy, spent_mu_squared, plan.id if plan.is_validated else None)
        pin_partner_keys(partners, self._pins_path, terms.fingerprints.values())
        if plan.is_validated and self.record.plan_id is None:
            if forecast := build_forecast(plan):  # Only a validated plan has subject counts.
                self._options.show_text(format_sections({"Forecast": [forecast.text]}))
            self.record.plan_id = plan.id
            self.record.used_digests.append(self.record.digest)
            self.record.write(self._path)

    def mark_finished(self, results_directory: Path) -> None:
        self.record.results_directory = results_directory
        self.record.write(self._path)

    def _find_unused_digest(self, terms: StudyTerms) -> str:
        """An approval code is single-use, so every rerun of a study has a new digest."""
        digests = map(terms.compute_digest, itertools.count())
        return next(digest for digest in digests if digest not in self.record.used_digests)

    def _require_approval(
        self,
        terms: StudyTerms,
        digest: str,
        is_same_study: bool,
        key_changes: list[str],
        additions: list[str],
    ) -> None:
        options, roster_code = self._options, terms.roster_code
        given_digest, _, given_code = options.approval_code.strip().lower().partition("/")
        if given_digest == digest and (
            given_code == roster_code if given_code and roster_code else not key_changes
        ):
            return
        if options.auto_approve and not key_changes and not additions:
            return
        if options.confirm_prompt is None:
            cause = " ".join(key_changes + additions) or "These terms have not been approved."
            if given_digest == digest and given_code:
                cause = "The sites' keys are not those that were approved."
            approval_code = "/".join(filter(None, [digest, roster_code]))
            raise RefusedError(
                f"its administrator has yet to consent. {cause[:500]} To take part, run `join` in "
                f"a terminal, or with --approve {approval_code}" + " or --yes" * (not key_changes)
            )
        question = "Do the other sites see this roster code?" if is_same_study else "Take part?"
        if not options.confirm_prompt(question):
            raise LgmfError("Declined. Nothing more about the data will leave this site.")

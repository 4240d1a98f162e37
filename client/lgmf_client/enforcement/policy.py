"""The site's policy. The site refuses every study and query that violates it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import Field, field_validator

from lgmf_core.models.encoders.encoder import list_built_in_encoders, load_encoder
from lgmf_core.privacy.accounting import compute_budget, compute_epsilon, is_within_budget
from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.protocol.plan import Plan
from lgmf_core.study import DEFAULT_EPSILON, MIN_DELTA, Split
from lgmf_core.support.errors import LgmfError, RefusedError
from lgmf_core.support.settings import Settings

FINGERPRINT_PATTERN = re.compile(r"[0-9a-f]{4}(-[0-9a-f]{4}){7}")
LOOSE_FINGERPRINT_PATTERN = re.compile(r"(?i)([0-9a-f][-: ]?){24,}")


class Policy(Settings):
    """The contents of policy.yaml.

    Attributes:
        largest_epsilon: The maximum ε of one study, composed over all of its models.
        lifetime_epsilon: The maximum ε of all studies together.
        delta: The δ at which both limits are evaluated.
        most_aggregations: The maximum number of aggregations for each model of a private study,
            whether or not they are unmasked. Each of `training.rounds` adds two.
        fewest_partners: The minimum number of other sites whose data is in any aggregate.
        partners: The expected partners' names, and fingerprints that their keys must match.
        colluding_sites: The number of sites assumed to collude with the coordinator.
        local_noise: Whether to add all of a release's noise instead of the site's fraction.
        smallest_group: The minimum size of a group that a study may report.
        share_site_results: Whether a non-private study may obtain this site's own results.
        encoders: Installed third-party encoders that may run.
        ledger: The ledger's path, absolute or relative to the state directory.
    """

    largest_epsilon: float = Field(8, gt=0)
    lifetime_epsilon: float = Field(20, gt=0)
    delta: float = Field(1e-5, ge=MIN_DELTA, le=1e-3)
    most_aggregations: int = Field(200, ge=1)
    fewest_partners: int = Field(2, ge=0)
    partners: tuple[str, ...] = ()
    colluding_sites: int = Field(1, ge=0)
    local_noise: bool = False
    smallest_group: int = Field(5, ge=1)
    share_site_results: bool = False
    allow_non_private: bool = False
    allow_unmasked: bool = False
    encoders: tuple[str, ...] = ()
    ledger: Path | None = None

    @field_validator("partners")
    @classmethod
    def _check_fingerprint_format(cls, partners: tuple[str, ...]) -> tuple[str, ...]:
        """A mistyped fingerprint would be parsed as a name, and so pin no key."""
        for entry in filter(LOOSE_FINGERPRINT_PATTERN.fullmatch, partners):
            if not FINGERPRINT_PATTERN.fullmatch(entry):
                raise ValueError(f"copy {entry!r} as `join` prints it: eight groups of four")
        return partners

    @classmethod
    def from_state_directory(cls, state_directory: Path, path: Path | None = None) -> Policy:
        """Read `path` if given, else policy.yaml in `state_directory`, else use the defaults."""
        default_path = state_directory / "policy.yaml"
        return cls.read(path or default_path) if path or default_path.exists() else cls()

    @property
    def max_study_mu_squared(self) -> float:
        return compute_budget(epsilon=self.largest_epsilon, delta=self.delta)

    @property
    def lifetime_mu_squared(self) -> float:
        return compute_budget(epsilon=self.lifetime_epsilon, delta=self.delta)

    def get_ledger_path(self, state_directory: Path) -> Path:
        return state_directory / (self.ledger or Path("ledger.sqlite")).expanduser()

    def allows_site_results(self, plan: Plan) -> bool:
        """Return whether a statistic of this site alone may be sent. Under DP none may."""
        return self.share_site_results and not plan.study.private

    def describe_budget(self, spent_mu_squared: float) -> str:
        """Describe the spent and the remaining lifetime budget. μ² is additive, but ε is not."""
        remaining_mu_squared = max(self.lifetime_mu_squared - spent_mu_squared, 0)
        spent_epsilon = compute_epsilon(spent_mu_squared, delta=self.delta)
        remaining_epsilon = compute_epsilon(remaining_mu_squared, delta=self.delta)
        return (
            f"ε = {spent_epsilon:.3g} of the lifetime budget of {self.lifetime_epsilon:g} is "
            f"spent. The remainder allows one study at ε = {remaining_epsilon:.3g}."
        )

    def explain_composition(self) -> str:
        """Explain why the two values of ε in `describe_budget` do not sum to the lifetime's."""
        epsilon = DEFAULT_EPSILON
        mu_squared = compute_budget(epsilon=epsilon, delta=self.delta)
        return (
            "Values of ε do not simply add up, because each study draws its own noise: two "
            f"studies at ε = {epsilon:g} together cost "
            f"{compute_epsilon(2 * mu_squared, delta=self.delta):.3g}, not {2 * epsilon:g}. So "
            "what is spent and what remains can sum to more than the budget."
        )

    def check_partners(
        self, partners: Sequence[PublicIdentity], pinned_keys: Mapping[str, str]
    ) -> None:
        """Disable trust on first use if the policy lists any fingerprint.

        A partner that is only pinned or named is accepted if every listed fingerprint is present,
        because it then cannot be impersonating a listed partner.

        Raises:
            RefusedError: A partner is not accepted.
        """
        listed_keys = set(filter(FINGERPRINT_PATTERN.fullmatch, self.partners))
        has_all_listed = listed_keys <= {partner.fingerprint for partner in partners}
        for partner in partners if listed_keys else ():
            name, fingerprint = partner.name, partner.fingerprint
            is_known = pinned_keys.get(name) == fingerprint or name in self.partners
            if fingerprint not in listed_keys and not (is_known and has_all_listed):
                raise RefusedError(
                    f"the policy lists its partners' fingerprints, but not that of {name!r}, "
                    f"{fingerprint}. Confirm it with that site directly, then add it to `partners`."
                )

    def check_plan(self, plan: Plan, site_name: str, *, spent_mu_squared: float) -> None:
        """Check a whole plan, given the μ² that the site has spent on other studies.

        Raises:
            RefusedError: The plan violates the policy.
        """
        if encoder := plan.requested_study.model.encoder_name:
            self._check_encoder(encoder)
        study, privacy, evaluation = plan.study, plan.study.privacy, plan.study.evaluation
        partner_count = max(plan.quorum - 1 - (evaluation.split in (Split.LOSO, Split.EXTERNAL)), 0)
        if partner_count < self.fewest_partners:
            raise RefusedError(
                f"an aggregate may hold the data of only {partner_count} other sites, and the "
                f"policy's fewest_partners is {self.fewest_partners}. Add sites or raise "
                "privacy.quorum."
            )
        if not plan.site_count / 2 < plan.quorum <= plan.site_count:
            raise RefusedError(
                f"the quorum is {plan.quorum} of {plan.site_count} sites. Set privacy.quorum to "
                "more than half of them, and at most all."
            )
        if not plan.is_masked and not self.allow_unmasked:
            raise RefusedError(
                "the study has no secure aggregation. Switch privacy.secure_aggregation on, or set "
                "allow_unmasked in the site's policy."
            )
        if privacy.colluding_sites < self.colluding_sites:
            raise RefusedError(
                f"the study's privacy.colluding_sites is {privacy.colluding_sites}, and the policy "
                f"requires noise that withstands {self.colluding_sites}. Raise it in the study."
            )
        if plan.is_masked and not study.private and plan.quorum - self.colluding_sites < 2:
            raise RefusedError(
                f"the policy's colluding_sites is {self.colluding_sites}, and in a quorum of "
                f"{plan.quorum} they could unmask this site's contribution, which has no noise. "
                "Add sites or raise privacy.quorum."
            )
        if privacy.smallest_group < self.smallest_group:
            raise RefusedError(
                f"the study's privacy.smallest_group is {privacy.smallest_group}, and the policy "
                f"requires at least {self.smallest_group}. Raise it in the study."
            )
        if site_name == evaluation.external_site and not self.share_site_results:
            raise RefusedError(
                "evaluation.external_site is this site, which would release its own test result. "
                "Choose another split, or set share_site_results in the site's policy."
            )
        if study.private:
            self._check_study_budget(plan.budget * plan.model_count, spent_mu_squared)
        elif not self.allow_non_private:
            raise RefusedError(
                "the study has no differential privacy. Set privacy.epsilon in the study, or "
                "allow_non_private in the site's policy."
            )

    def check_aggregation_count(self, plan: Plan, sequence_number: int) -> None:
        """Raise RefusedError if a private study's `sequence_number` is past its limit.

        An aggregation costs nothing if it stays masked, and next to nothing at a tiny μ², but each
        lets the coordinator time the site. The number must increase, so it bounds their count.
        """
        limit = plan.model_count * (self.most_aggregations + 2 * (plan.study.training.rounds or 0))
        if plan.study.private and sequence_number > limit:
            raise RefusedError(
                f"the study has used all {limit} aggregations that the policy allows it. If "
                "outages caused the repeats, raise most_aggregations in the site's policy."
            )

    def check_lifetime_budget(self, total_mu_squared: float) -> None:
        """Raise RefusedError if the μ² of all studies together exceeds `lifetime_epsilon`."""
        if not is_within_budget(total_mu_squared, self.lifetime_mu_squared):
            epsilon = compute_epsilon(total_mu_squared, delta=self.delta)
            raise RefusedError(
                f"all studies on this data would cost ε = {epsilon:.1f}, and the policy's "
                f"lifetime_epsilon is {self.lifetime_epsilon:g}. Lower privacy.epsilon."
            )

    def _check_study_budget(self, study_mu_squared: float, spent_mu_squared: float) -> None:
        if not is_within_budget(study_mu_squared, self.max_study_mu_squared):
            epsilon = compute_epsilon(study_mu_squared, delta=self.delta)
            raise RefusedError(
                f"the study's models together cost ε = {epsilon:.1f}, and the policy's "
                f"largest_epsilon is {self.largest_epsilon:g}. Lower privacy.epsilon, or use a "
                "hold-out split, which trains one model."
            )
        self.check_lifetime_budget(study_mu_squared + spent_mu_squared)

    def _check_encoder(self, name: str) -> None:
        if name not in {*list_built_in_encoders(), *self.encoders}:
            raise RefusedError(
                f"the encoder {name!r} is not built into LGMF. Install it, and add it to "
                "`encoders` in the site's policy."
            )
        try:
            load_encoder(name)
        except LgmfError:
            raise RefusedError(f"the encoder {name!r} is not installed. Install it.") from None

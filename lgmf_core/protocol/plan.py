"""The plan of a study and the configuration of each stage, which precede every query."""

import hashlib
import math
from collections import Counter
from functools import cached_property
from typing import Annotated, Self

from pydantic import Field, model_validator

from lgmf_core.features.global_statistics import GlobalStatistics
from lgmf_core.features.layout import Layout
from lgmf_core.features.splits import Fold
from lgmf_core.privacy.accounting import LedgerEntry, Partition, compute_noise_std
from lgmf_core.privacy.mechanisms import compute_site_noise_fraction
from lgmf_core.privacy.secure_aggregation.fixed_point import MAX_SITES
from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.protocol.accountant_state import AccountantState
from lgmf_core.study import MIN_SECURE_AGGREGATION_SITES, EvaluationSettings, Split, Study
from lgmf_core.support.serialisation import Array, Record
from lgmf_core.trained import TrainedModel

SubjectCount = Annotated[int, Field(ge=0, le=10**9)]


class Plan(Record):
    """One run of a study among a fixed set of sites.

    A proposal has only the first three fields. `build_validated_plan` derives the others from the
    sites' descriptions. `id` hashes the stored field names and their order, so neither may change.

    Attributes:
        run_id: A random value that distinguishes runs of the same study.
        requested_study: The settings as written, including options that DP disables.
        folds: One per model to be fitted.
        subject_counts: The public subject count of each of `layout.sites`.
    """

    run_id: Annotated[str, Field(alias="run")]
    requested_study: Annotated[Study, Field(alias="requested")]
    public_identities: Annotated[tuple[PublicIdentity, ...], Field(alias="cards")]
    layout: Layout = Layout(sites=(), atlases={}, anatomy=(), has_regional_features=False)
    folds: tuple[Fold, ...] = ()
    subject_counts: Annotated[tuple[SubjectCount, ...], Field(alias="listed")] = ()

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        exchange_keys = [site.exchange_key for site in self.public_identities]
        _require_unique("public_identities", "name", self.site_names)
        _require_unique("public_identities", "exchange_key", exchange_keys)
        _require_unique("folds", "name", [fold.name for fold in self.folds])
        if self.site_count > MAX_SITES:
            raise ValueError(
                f"Plan.public_identities has {self.site_count} sites; expected at most {MAX_SITES}"
            )
        for fold in self.folds:
            if not _matches_split(fold, self.study.evaluation):
                raise ValueError(
                    f"Plan.folds has {fold!r}, which does not belong to evaluation.split "
                    f"'{self.study.evaluation.split}'"
                )
        return self

    @cached_property
    def id(self) -> str:
        """The SHA-256 of all fields. Ledgers are keyed by it, so no two plans share a budget."""
        return hashlib.sha256(self.split_arrays()[0].encode()).hexdigest()

    @cached_property
    def privacy_mode(self) -> PrivacyMode:
        return PrivacyMode.from_study(self.requested_study)

    @property
    def study(self) -> Study:
        """The study as it runs, without `disabled_options`."""
        return self.privacy_mode.study

    @property
    def reported_study(self) -> Study:
        """`requested_study` with the number of folds that ran, which a `fold` column decides."""
        if fold_count := sum(fold.from_column for fold in self.folds):
            return self.requested_study.changed({"evaluation.folds": fold_count})
        return self.requested_study

    @property
    def disabled_options(self) -> tuple[str, ...]:
        return self.privacy_mode.disabled_options

    @property
    def budget(self) -> float:
        """The μ² that each model may spend, or zero without DP."""
        return self.privacy_mode.budget

    @property
    def site_names(self) -> list[str]:
        """The names of the federation's nodes, in the order of `public_identities`."""
        return [site.name for site in self.public_identities]

    @property
    def site_count(self) -> int:
        return len(self.public_identities)

    @property
    def is_masked(self) -> bool:
        """Whether secure aggregation is enabled and has enough sites."""
        has_enough_sites = self.site_count >= MIN_SECURE_AGGREGATION_SITES
        return self.study.privacy.secure_aggregation and has_enough_sites

    @property
    def quorum(self) -> int:
        """The minimum number of sites in an aggregation."""
        return self.study.privacy.compute_quorum(self.site_count)

    @property
    def is_validated(self) -> bool:
        """Whether the plan has a layout. Otherwise it is a proposal."""
        return bool(self.layout.sites)

    @property
    def model_count(self) -> int:
        """The number of models to be fitted. For a proposal, it is predicted from the settings."""
        evaluation = self.study.evaluation
        fold_counts = {Split.CV: evaluation.folds, Split.LOSO: self.site_count}
        fold_count = fold_counts.get(evaluation.split, 0)
        return len(self.folds) or 1 + fold_count * ("classification" in self.study.analyses)

    @property
    def key_context(self) -> str:
        """The text for which a site signs its ephemeral key: `id` and the plan's maximum μ²."""
        return f"{self.id}/{self.budget * len(self.folds)!r}"

    def clip_accountant_state(self, state: AccountantState) -> AccountantState:
        """Limit another party's reported spending to what this plan could have spent."""
        return state.clip_to_budget(self.budget, {fold.name for fold in self.folds})

    def compute_noise_fraction(self, site_count: int) -> float:
        """Return the fraction of a release's σ that each of `site_count` participants adds."""
        return compute_site_noise_fraction(
            site_count=site_count,
            colluding_count=self.study.privacy.colluding_sites,
            is_masked=self.is_masked,
        )

    def compute_total_noise_std(self, sensitivity: float, mu_squared: float) -> float:
        """Return the σ of an aggregate if every site participates and none sets `local_noise`."""
        fraction = self.compute_noise_fraction(self.site_count)
        return compute_noise_std(sensitivity, mu_squared) * fraction * math.sqrt(self.site_count)


def _require_unique(field: str, attribute: str, values: list[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"Plan.{field} has {attribute} {value!r} {count} times; expected once")


def _matches_split(fold: Fold, evaluation: EvaluationSettings) -> bool:
    """The policy checks only the split, so a fold may test one site only if the split says so."""
    if fold.test_site is not None:
        return fold.test_fold is None and (
            evaluation.split == Split.LOSO or fold.test_site == evaluation.external_site
        )
    if fold.test_fold is not None:
        return evaluation.split == Split.CV or (
            evaluation.split == Split.HOLDOUT and not fold.from_column
        )
    return True


class StageConfig(Record):
    """The constants of one stage, sent to each site once rather than with every query.

    Attributes:
        fold: During fitting, the fold of the model being fitted.
        global_statistics: During fitting, the fold's preprocessing statistics, once known.
        models: During evaluation, one model per fold of the plan. The last is the final model.
        batch_prevalences: During fitting under DP, the estimates of shape [site, bucket].
    """

    plan: Plan
    fold: Fold | None = None
    global_statistics: GlobalStatistics | None = None
    models: tuple[TrainedModel, ...] = ()
    batch_prevalences: Array | None = None

    @model_validator(mode="after")
    def _check_against_plan(self) -> Self:
        """A site's policy checks and accounting use the plan, so every field must match it."""
        plan = self.plan
        if self.fold and self.fold not in plan.folds:
            raise ValueError(f"StageConfig.fold is {self.fold!r}; expected one of {plan.folds}")
        if self.models and len(self.models) != len(plan.folds):
            raise ValueError(
                f"StageConfig.models has length {len(self.models)}; expected {len(plan.folds)}, "
                "one for each of plan.folds"
            )
        for index, (model, fold) in enumerate(zip(self.models, plan.folds, strict=False)):
            for field, expected in (("study", plan.study), ("layout", plan.layout), ("fold", fold)):
                if (actual := getattr(model, field)) != expected:
                    differences = "; ".join(
                        f"{name}={value!r:.200}, expected {getattr(expected, name)!r:.200}"
                        for name, value in actual or ()
                        if value != getattr(expected, name)
                    )
                    raise ValueError(
                        f"StageConfig.models[{index}].{field} differs from the plan: "
                        f"{differences or actual}"
                    )
        return self

    def build_ledger_entries(self, partition: Partition, mu_squared: float) -> list[LedgerEntry]:
        """Return the entries that one release from `partition` adds to a ledger."""
        folds = self.plan.folds
        if partition == "everyone":  # The last model's two partitions cover every subject.
            return [LedgerEntry(folds[-1].name, part, mu_squared) for part in ("training", "test")]
        if partition == "test":
            return [LedgerEntry(fold.name, "test", mu_squared) for fold in folds if fold.has_test]
        return [LedgerEntry(self.fold.name, partition, mu_squared)] if self.fold else []

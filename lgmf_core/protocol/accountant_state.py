"""A study's privacy spending, in the form in which a site and the coordinator synchronise it."""

from collections import defaultdict
from collections.abc import Collection, Container
from typing import Annotated, Self

from pydantic import Field

from lgmf_core.privacy.accounting import ROUNDING_TOLERANCE, LedgerEntry, Partition
from lgmf_core.support.serialisation import Record

SequenceNumber = Annotated[int, Field(ge=0, lt=2**48)]


class AccountantState(Record):
    """One party's record of one study.

    Attributes:
        sequence: The sequence number of the latest aggregation.
        entries: The total μ² of each model and partition.
    """

    sequence: SequenceNumber = 0
    entries: Annotated[tuple[LedgerEntry, ...], Field(alias="charges")] = ()

    def clip_to_budget(self, budget: float, model_names: Container[str]) -> Self:
        """Keep only positive entries of `model_names`, each capped at `budget`."""
        clipped_entries = {
            (model, partition): LedgerEntry(model, partition, min(mu_squared, budget))
            for model, partition, mu_squared in self.entries
            if model in model_names and mu_squared > 0
        }
        return self.model_copy(update={"entries": tuple(clipped_entries.values())})

    def get_excess_entries(self, other: AccountantState) -> list[LedgerEntry]:
        """Return the entries that would raise each total of `other` to this state's total."""
        totals = {(model, partition): mu_squared for model, partition, mu_squared in other.entries}
        return [
            LedgerEntry(model, partition, mu_squared - totals.get((model, partition), 0))
            for model, partition, mu_squared in self.entries
            if mu_squared > totals.get((model, partition), 0) * (1 + ROUNDING_TOLERANCE / 10)
        ]


def select_corroborated_state(
    states: Collection[AccountantState], min_count: int
) -> AccountantState:
    """Return the highest sequence number and totals that `min_count` of `states` each reach."""
    if len(states) < min_count:
        return AccountantState()
    totals: dict[tuple[str, Partition], list[float]] = defaultdict(list)
    for state in states:
        for model, partition, mu_squared in state.entries:
            totals[model, partition].append(mu_squared)
    return AccountantState(
        sequence=sorted(state.sequence for state in states)[-min_count],
        entries=tuple(
            LedgerEntry(*key, sorted(values)[-min_count])
            for key, values in totals.items()
            if len(values) >= min_count
        ),
    )


class PriorStudyAccount(Record):
    """An earlier study's spending. `signed_key` proves that the site joined `key_context`."""

    key_context: Annotated[str, Field(alias="stake")]
    signed_key: str = Field(pattern="^[0-9a-f]{192}$")
    accountant_state: Annotated[AccountantState, Field(alias="books")]

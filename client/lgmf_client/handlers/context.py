"""Dispatch of queries to their handlers, and the context that every handler receives."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

from lgmf_client.dataset import LocalDataset
from lgmf_core.features.subjects import Subjects
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.support.errors import RefusedError
from lgmf_core.support.serialisation import Record


@singledispatch
def handle_query(query: Record, context: QueryContext) -> Record:
    """Compute the site's unmasked reply, with the handler that is registered for the query's type.

    Raises:
        RefusedError: If no handler is registered, or the stage lacks something that it needs.
    """
    raise RefusedError(f"this site has no handler for {type(query).__name__}.")


class QueryContext:
    """A site's data and cached state for one stage. All of it can be rebuilt after a restart.

    Args:
        stage_config: The stage's plan, fold, global statistics and models.
        dataset: The local data.
        min_shared_count: The minimum number of subjects behind a result that is not aggregated
            with other sites. It is infinite if the policy forbids such results.
    """

    def __init__(
        self, stage_config: StageConfig, dataset: LocalDataset, min_shared_count: float
    ) -> None:
        self.stage_config, self.dataset = stage_config, dataset
        self.min_shared_count = min_shared_count
        self.plan, self.study = stage_config.plan, stage_config.plan.study
        self._states: dict[object, Any] = {}

    @property
    def subjects(self) -> Subjects:
        return self.dataset.get_subjects(self.plan)

    def get_state[State](self, factory: Callable[[QueryContext], State]) -> State:
        """Return `factory(self)`, which is computed once per stage."""
        if factory not in self._states:
            self._states[factory] = factory(self)
        state: State = self._states[factory]
        return state

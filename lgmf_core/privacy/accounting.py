"""Privacy accounting in Gaussian differential privacy (GDP; Dong, Roth and Su 2022).

Every release is a Gaussian mechanism on a whole partition of the subjects, without subsampling, so
composition is exact: a release has μ² = (sensitivity / σ)², and μ² is additive. Opacus converts μ
to ε.
"""

import functools
import importlib
import logging
import math
from collections import Counter
from collections.abc import Iterable
from types import ModuleType
from typing import Literal, NamedTuple

lazy from scipy.optimize import brentq

Partition = Literal["training", "test", "everyone"]
# The relative amount by which a sum of μ² may exceed its budget through floating-point rounding.
ROUNDING_TOLERANCE = 1e-9
MAX_EPSILON = 500  # e^ε overflows not far above this.
# The part of δ that is reserved for samples beyond 17σ, where the sampler is inexact. It bounds
# (1 + e^ε) · sample_count · P(|z| > 17) for ε ≤ 50 and 10¹² samples. Subtracting it changes no
# float above 2e-14, and so no budget that a site has signed.
SAMPLER_DELTA = 1e-30


class LedgerEntry(NamedTuple):
    """The μ² spent on one partition of the model that the fold name `model` identifies."""

    model: str
    partition: Partition
    mu_squared: float


def compose_mu_squared(entries: Iterable[LedgerEntry]) -> float:
    """Compose ledger entries: μ² = Σ_model max(μ²_training, μ²_test).

    A subject is in a model's training or test partition, never both. Changing a subject's fold
    moves them between the two. The maximum covers that case too, because adding or removing a
    subject changes every aggregate by at most 1/√2 of its sensitivity.
    """
    totals_by_model: dict[str, Counter[Partition]] = {}
    for model, partition, mu_squared in entries:
        totals_by_model.setdefault(model, Counter())[partition] += mu_squared  # type: ignore[assignment]
    return sum(max(totals.values()) for totals in totals_by_model.values())


@functools.cache
def compute_budget(*, epsilon: float, delta: float) -> float:
    """Return the largest μ² that satisfies (ε, δ)-DP. `epsilon` is capped at `MAX_EPSILON`."""
    epsilon, delta = min(epsilon, MAX_EPSILON), delta - SAMPLER_DELTA
    mu = brentq(
        lambda mu: _import_gdp().delta_eps_mu(eps=epsilon, mu=mu) - delta, 1e-6, 100, xtol=1e-14
    )
    return float(mu) ** 2


def compute_epsilon(mu_squared: float, *, delta: float) -> float:
    """Return the smallest ε at which μ-GDP implies (ε, δ)-DP.

    Above `MAX_EPSILON`, where Opacus's search ends, return the looser bound of concentrated DP:
    ε = μ²/2 + μ √(2 ln(1/δ)).
    """
    mu, gaussian_delta = math.sqrt(mu_squared), delta - SAMPLER_DELTA
    if mu_squared == 0 or _import_gdp().delta_eps_mu(eps=0, mu=mu) <= gaussian_delta:
        return 0.0
    if mu_squared >= compute_budget(epsilon=MAX_EPSILON, delta=delta):
        return mu_squared / 2 + mu * math.sqrt(2 * math.log(1 / gaussian_delta))
    return float(_import_gdp().eps_from_mu(mu=mu, delta=gaussian_delta))


def compute_noise_std(sensitivity: float, mu_squared: float) -> float:
    """Return σ = sensitivity / μ for a Gaussian mechanism with this L2 sensitivity."""
    return sensitivity / math.sqrt(mu_squared)


def is_within_budget(mu_squared: float, budget: float) -> bool:
    return mu_squared <= budget * (1 + ROUNDING_TOLERANCE)


@functools.cache
def _import_gdp() -> ModuleType:
    """Import Opacus on first use, as it is slow, and undo its changes to the root logger."""
    root_logger = logging.getLogger()
    handlers, level = root_logger.handlers[:], root_logger.level
    module = importlib.import_module("opacus.accountants.analysis.gdp")
    root_logger.handlers[:] = handlers
    root_logger.setLevel(level)
    return module

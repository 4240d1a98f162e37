"""Check the sites' contributions before they are unmasked, and their total afterwards."""

import logging
import math
from collections import Counter
from typing import Any

import numpy as np

from lgmf_core.privacy.secure_aggregation.fixed_point import Encoding
from lgmf_core.protocol.envelope import Contribution, Response
from lgmf_core.protocol.messages import AggregateQuery, ParticipantsQuery
from lgmf_core.protocol.plan import Plan
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.errors import LgmfError

log = logging.getLogger(__name__)

# P(‖N(0, I)‖ > √dimension + t) ≤ exp(−t²/2), which is 2e-22 at this t.
NOISE_NORM_MARGIN = 10
# `ParticipantsQuery` also counts those excluded by name, whom `Plan.subject_counts` omits.
MAX_UNLISTED_COUNT = 100_000


def filter_valid_contributions(
    responses: dict[str, Response], encoding: Encoding, allowed_noise_stds: tuple[float, float]
) -> dict[str, Contribution]:
    """Keep the contributions with the most common schema, matching words and an allowed σ.

    Args:
        responses: The responses by site name.
        encoding: The query's fixed-point encoding.
        allowed_noise_stds: A site's fraction of the required σ, and all of it for `local_noise`.
    """
    contributions = {
        site: response.contribution for site, response in responses.items() if response.contribution
    }
    schemas = {
        site: contribution.reply_schema.model_dump_json()
        for site, contribution in contributions.items()
    }
    valid_contributions = {}
    for majority_schema, _ in Counter(schemas.values()).most_common(1):
        for site, contribution in sorted(contributions.items()):
            word_count = len(encoding.scales) * sum(contribution.reply_schema.sizes)
            if (
                schemas[site] != majority_schema
                or contribution.words.dtype != encoding.word_dtype
                or contribution.words.shape != (word_count,)
            ):
                log.warning("Rejected a malformed contribution from %s.", site)
            elif not any(math.isclose(contribution.noise_std, std) for std in allowed_noise_stds):
                log.warning(
                    "Rejected a contribution from %s: noise_std is %.3g; expected %.3g or %.3g.",
                    *(site, contribution.noise_std, *allowed_noise_stds),
                )
            else:
                valid_contributions[site] = contribution
    return valid_contributions


def check_total_norm(
    label: str, plan: Plan, query: AggregateQuery[Any], values: FloatArray, noise_std: float
) -> None:
    """Raise LgmfError if no cohort of the plan's size could give this total in a private study.

    Each subject adds a vector whose L2 norm is at most the query's sensitivity.
    """
    if not plan.study.private or query.sensitivity is None:
        return
    unlisted_count = MAX_UNLISTED_COUNT * isinstance(query, ParticipantsQuery)
    max_norm = query.sensitivity * (sum(plan.subject_counts) + unlisted_count)
    max_norm += noise_std * (math.sqrt(values.size) + NOISE_NORM_MARGIN)
    if (norm := np.linalg.norm(values)) > max_norm:
        raise LgmfError(
            f"The total of {label!r} has L2 norm {norm:.3g}, and these sites' subjects and noise "
            f"can give at most {max_norm:.3g}, so it was discarded. A site sent a wrong "
            "contribution or mask seed, and the masks hide which. Have every site reinstall LGMF "
            "before you resume, as each attempt spends privacy budget."
        )

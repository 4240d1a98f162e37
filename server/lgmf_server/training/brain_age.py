"""Train one fold's brain-age encoder, and select the round with the lowest validation error."""

import logging
from dataclasses import dataclass

import numpy as np
import torch

from lgmf_core.features.subjects import COVARIATE_SCALES
from lgmf_core.models.brain_age import GlobalLocalTransformer
from lgmf_core.protocol.messages import BrainAgeTrainQuery, BrainAgeUpdate
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.study import TrainingSettings
from lgmf_server.training.context import FoldContext
from lgmf_server.training.global_statistics import TooFewSubjectsError
from lgmf_server.training.optimisers import FedAdam

log = logging.getLogger(__name__)

YEARS_PER_UNIT = COVARIATE_SCALES["age"][1]
MIN_VALIDATION_SUBJECTS = 2


@dataclass(frozen=True)
class BrainAgeHistory:
    """Root-mean-square validation errors in years. The field names are keys of metrics.json."""

    kept_round: int
    error: float
    error_of_mean_age: float
    errors_by_round: list[float]


def fit_brain_age(context: FoldContext) -> tuple[FloatArray, BrainAgeHistory]:
    """Train the encoder with FedAdam, and return the best round's flat weights and the history.

    Raises:
        TooFewSubjectsError: If too few subjects have a T1 image and an age.
    """
    settings = context.study.brain_age
    optimiser = FedAdam(TrainingSettings(learning_rate=settings.learning_rate, adaptivity=1e-6))
    best_weights = weights = _initialise_weights(context.study.seed)
    errors: list[float] = []
    for round_number in range(1, settings.rounds + 1):
        context.report_progress(f"brain age, round {round_number}", 0, 1)
        update = context.aggregate_query(
            f"brain age round {round_number}", BrainAgeTrainQuery(weights=weights)
        )
        _require_images(update, context)
        _, mean_age, mean_square, squared_error = update.validation_sums / update.validation_sums[0]
        errors.append(_compute_rms_years(squared_error))
        if errors[-1] == min(errors):
            best_weights = weights
        # The gradient of an absolute error does not vanish, so the learning rate must decay.
        decay = 1 - (round_number - 1) / settings.rounds
        step = decay * optimiser.compute_update(update.gradient / update.subject_count)
        weights = (weights + step).astype(np.float32)

    age_std = _compute_rms_years(mean_square - mean_age**2)
    if min(errors) >= age_std:
        log.warning("The brain-age encoder is no better than the mean age. Raise brain_age.rounds.")
    return best_weights, BrainAgeHistory(int(np.argmin(errors)) + 1, min(errors), age_std, errors)


def _initialise_weights(seed: int) -> FloatArray:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        encoder = GlobalLocalTransformer()
    return torch.nn.utils.parameters_to_vector(encoder.parameters()).detach().numpy()


def _require_images(update: BrainAgeUpdate, context: FoldContext) -> None:
    if not update.subject_count or update.validation_sums[0] < MIN_VALIDATION_SUBJECTS:
        raise TooFewSubjectsError(
            "Too few training subjects have both a T1 image and an age: a site needs "
            f"{context.study.privacy.smallest_group} (privacy.smallest_group), and validation "
            f"needs {MIN_VALIDATION_SUBJECTS} more. Add images with `lgmf-client extract --t1`, or "
            "set brain_age.enabled to false."
        )


def _compute_rms_years(mean_square: float) -> float:
    return float(YEARS_PER_UNIT * max(mean_square, 0) ** 0.5)

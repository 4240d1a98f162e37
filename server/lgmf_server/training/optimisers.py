"""Server optimisers, which turn the sites' mean gradient into an update of the global weights."""

import numpy as np
from numpy.typing import NDArray

from lgmf_core.stats.histograms import FloatArray
from lgmf_core.study import TrainingSettings

BETA_1, BETA_2 = 0.8, 0.99
MIRROR_SCALE = 1e-3
MIRROR_STEP, MAX_MIRROR_STEP = 0.15, 1.2
DAMPING_DECREASE, DAMPING_INCREASE = 0.5, 1.2
NOISE_ADAPTIVITY_FACTOR = 10.0


class FedAvg:
    """FedAvg and FedProx: Δ = −η_local · K · g, the mean of the sites' moves over K local steps."""

    def __init__(self, settings: TrainingSettings) -> None:
        self._step_size = settings.local_learning_rate * settings.local_step_count

    def compute_update(self, gradient: FloatArray, noise_std: float = 0.0) -> FloatArray:
        return -self._step_size * gradient


class FedAdam:
    """Adam at the server (Reddi et al. 2021): Δ = −η · m̂ / (√v̂ + τ).

    m̂ and v̂ are the bias-corrected moving averages of g and g², and τ is `training.adaptivity`.
    With one local step, this is full-batch Adam. Given `noise_std`, τ is at least ten times that,
    so that noise alone does not move a weight at the full rate.
    """

    def __init__(self, settings: TrainingSettings) -> None:
        self._settings, self._step_count = settings, 0
        self._first_moment: FloatArray = np.zeros(1)
        self._second_moment: FloatArray = np.zeros(1)

    def compute_update(self, gradient: FloatArray, noise_std: float = 0.0) -> FloatArray:
        self._step_count += 1
        self._first_moment = BETA_1 * self._first_moment + (1 - BETA_1) * gradient
        self._second_moment = BETA_2 * self._second_moment + (1 - BETA_2) * gradient**2
        first_moment = self._first_moment / (1 - BETA_1**self._step_count)
        second_moment = self._second_moment / (1 - BETA_2**self._step_count)
        adaptivity = max(self._settings.adaptivity, NOISE_ADAPTIVITY_FACTOR * noise_std)
        denominator = np.sqrt(second_moment) + adaptivity
        return np.asarray(-self._settings.learning_rate * first_moment / denominator)


class MirrorDescent:
    """Mirror descent under the hypentropy map (Ghai et al. 2020): w = β sinh(θ), θ ← θ − η g.

    It acts as gradient descent on small weights and grows a large one exponentially, so it finds a
    few informative features among thousands. η makes the first step's root mean square
    `MIRROR_STEP`, and no step moves θ by more than `MAX_MIRROR_STEP`. A weight whose gradient
    changes sign has overshot or follows noise, so its step is damped.
    """

    def __init__(self) -> None:
        self._learning_rate = 0.0
        self._damping: FloatArray = np.ones(1)
        self._previous_gradient: FloatArray = np.zeros(1)

    def compute_weights(self, weights: FloatArray, gradient: FloatArray) -> FloatArray:
        """Return the weights after one step."""
        if not gradient.any():
            return weights
        self._learning_rate = (
            self._learning_rate or MIRROR_STEP / float(np.mean(gradient**2)) ** 0.5
        )
        factors = np.where(
            gradient * self._previous_gradient < 0, DAMPING_DECREASE, DAMPING_INCREASE
        )
        self._damping, self._previous_gradient = np.minimum(self._damping * factors, 1), gradient
        step = self._learning_rate * self._damping * gradient
        step /= np.maximum(np.abs(step).max() / MAX_MIRROR_STEP, 1)
        return np.asarray(MIRROR_SCALE * np.sinh(np.arcsinh(weights / MIRROR_SCALE) - step))


class ServerOptimiser:
    """Mirror descent on the weights of `sparse_mask`, and `training.strategy` on the rest."""

    def __init__(self, settings: TrainingSettings, sparse_mask: NDArray[np.bool_]) -> None:
        self._dense = FedAdam(settings) if settings.strategy == "fedadam" else FedAvg(settings)
        self._sparse, self._sparse_mask = MirrorDescent(), sparse_mask

    def compute_weights(
        self, weights: FloatArray, gradient: FloatArray, noise_std: float = 0.0
    ) -> FloatArray:
        """Return the weights after one step. `noise_std` is the DP noise in each gradient entry."""
        mask, updated = self._sparse_mask, weights.astype(float)
        # Beside an edge readout, which takes most of a clipped gradient, the rest is mostly noise.
        updated[~mask] += self._dense.compute_update(gradient[~mask], noise_std * mask.any())
        updated[mask] = self._sparse.compute_weights(weights[mask], gradient[mask])
        return updated

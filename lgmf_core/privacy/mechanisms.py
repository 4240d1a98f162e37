"""The distributed Gaussian mechanism: per-subject clipping and cryptographically seeded noise."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lgmf_core.privacy.secure_aggregation.keystream import generate_random_words
from lgmf_core.stats.histograms import FloatArray

GRID_STEPS_PER_STD = 512
WORDS_PER_SAMPLE = 4
MAX_NOISE_Z = 19  # No sample exceeds this many standard deviations.


def sample_gaussian_noise(sample_count: int, key: bytes) -> FloatArray:
    """Return standard normal values that are unpredictable without the 32-byte `key`.

    Each inverts the CDF at a uniform value of 244 bits. The upper half is mirrored, because a
    float resolves probabilities near 0 but not near 1.
    """
    words = generate_random_words(WORDS_PER_SAMPLE * sample_count, key).reshape(
        WORDS_PER_SAMPLE, sample_count
    )
    is_positive = words[0] >= 2**63
    fraction: FloatArray = np.full(sample_count, 0.5)
    for low_words in words[:0:-1]:
        fraction = (low_words + fraction) * 2.0**-64
    high_bits = np.where(is_positive, ~words[0], words[0]) >> np.uint64(12)
    lower_tail = torch.special.ndtri(torch.from_numpy((high_bits + fraction) * 2.0**-52)).numpy()
    noise: FloatArray = np.where(is_positive, -lower_tail, lower_tail)
    return noise


def add_gaussian_noise(values: FloatArray, noise_std: float, key: bytes) -> FloatArray:
    """Add N(0, noise_std²) to a vector and round to a public grid of 512 to 1,024 steps per σ.

    A floating-point sampler cannot produce every value, and the missing ones would reveal the
    input. It does produce every point of this grid within 17σ, for any input, and
    `accounting.SAMPLER_DELTA` covers the tails beyond.
    """
    grid_step = 2.0 ** math.floor(math.log2(noise_std / GRID_STEPS_PER_STD))
    noise = noise_std * sample_gaussian_noise(len(values), key)
    rounded: FloatArray = np.rint((values + noise) / grid_step) * grid_step
    return rounded


def compute_site_noise_fraction(*, site_count: int, colluding_count: int, is_masked: bool) -> float:
    """Return the fraction of a release's σ that each site adds: 1 / √(sites − colluders).

    Colluding sites can subtract their own noise, so the other sites must supply all of σ². Without
    masks every reply is a separate release, and the fraction is 1.
    """
    return 1 / math.sqrt(max(site_count - colluding_count, 1)) if is_masked else 1.0


def clip_row_norms(rows: Tensor) -> Tensor:
    """Clip each row of [subjects, ...] to an L2 norm of at most 1.

    A row with any non-finite value becomes zero, so whatever goes wrong for one subject gives that
    subject no contribution, and affects no other.
    """
    if not rows.numel():
        return rows
    # One non-finite entry makes the norm non-finite, and so every scaled entry NaN or 0.
    norms = torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.ndim)), keepdim=True)
    clipped: Tensor = (rows / norms.clamp(min=1)).nan_to_num_(0, 0, 0)
    return clipped


def normalise_rows(values: Tensor) -> Tensor:
    """Centre each row of [subjects, features] on its own mean and scale it to unit L2 norm.

    The norm is a public bound that depends on no other subject. Non-finite values become 0.
    """
    values = values.nan_to_num(0, 0, 0)
    return normalize(values.sub_(values.mean(1, keepdim=True)), out=values)

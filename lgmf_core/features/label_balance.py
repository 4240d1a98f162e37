"""Each batch's prevalence, by which training gives its patients and controls equal total weight.

A batch is one scanner at one site. With equal weights, a feature that identifies the batch is
uncorrelated with the label, however the batch was recruited. Under DP the prevalences come from a
noised release, so a subject's weight depends only on their own record and on that release.
"""

import numpy as np
from scipy.special import betainc, softmax

from lgmf_core.features.layout import Layout
from lgmf_core.features.splits import IntArray, compute_keyed_hash
from lgmf_core.features.subjects import Column, Subjects
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.study import Study

# Scanner names are private, so each is hashed to one of this many buckets of its site.
BATCH_BUCKET_COUNT = 512
PREVALENCE_GRID_EDGES = np.linspace(0, 1, 201)
# The prior of a batch's prevalence: the weight and concentration of two beta distributions, whose
# mean is the study's prevalence. Some batches are recruited to match it, and others in any ratio.
PREVALENCE_PRIOR = ((0.4, 100.0), (0.6, 2.0))
EXACT_PRIOR_COUNT = 0.5


def get_batch_buckets(
    subjects: Subjects, study: Study, layout: Layout
) -> tuple[IntArray, IntArray]:
    """Return each subject's site index and bucket. Both depend on that subject's record only."""
    sites = [layout.sites.index(site) for site in subjects.table[Column.SITE]]
    hashes = [compute_keyed_hash(study, "batch", batch) for batch in subjects.table[Column.BATCH]]
    return np.array(sites, int), np.array(hashes, int) % BATCH_BUCKET_COUNT


def compute_exact_prevalences(subjects: Subjects, prevalence: float) -> FloatArray:
    """Return the prevalence of each subject's batch, shrunk slightly so that it is never 0 or 1."""
    _, batches = np.unique(np.array(subjects.table[Column.BATCH], dtype=str), return_inverse=True)
    patient_counts = np.bincount(batches, subjects.labels) + EXACT_PRIOR_COUNT * prevalence
    return np.asarray((patient_counts / (np.bincount(batches) + EXACT_PRIOR_COUNT))[batches])


def estimate_prevalences(counts: FloatArray, noise_std: float, prevalence: float) -> FloatArray:
    """Return each bucket's posterior mean prevalence, with its size at the maximum likelihood.

    Args:
        counts: Noised counts of controls and patients, of shape [bucket, label].
        noise_std: The standard deviation of the noise in each count.
        prevalence: The study's prevalence, which is the prior mean.
    """
    edges = PREVALENCE_GRID_EDGES
    prior = sum(
        weight * np.diff(betainc(count * prevalence, count * (1 - prevalence), edges))
        for weight, count in PREVALENCE_PRIOR
    )
    grid = (edges[:-1] + edges[1:]) / 2
    fractions = np.stack([1 - grid, grid])  # [label, grid point]
    projections, squared_norms = counts @ fractions, np.square(fractions).sum(0)
    sizes = (projections / squared_norms).clip(min=1)
    log_likelihood = sizes * (projections - sizes * squared_norms / 2) / noise_std**2
    return np.asarray(softmax(log_likelihood + np.log(prior), axis=1) @ grid)


def compute_class_weights(
    labels: FloatArray, prevalences: FloatArray, target_prevalence: float
) -> FloatArray:
    """Return the largest weights in [0, 1] that change `prevalences` to `target_prevalence`."""
    odds_ratios = target_prevalence * (1 - prevalences) / ((1 - target_prevalence) * prevalences)
    return np.asarray(np.where(labels == 1, odds_ratios, 1 / odds_ratios).clip(max=1), float)

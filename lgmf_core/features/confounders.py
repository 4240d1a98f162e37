"""Baseline predictors that use only site, demographics or head motion. A model must beat them."""

import numpy as np

from lgmf_core.features.subjects import Column, Mask, Subjects
from lgmf_core.stats.histograms import FloatArray

COVARIATES = ("age", "sex", "education", "mean_fd")
BASELINES = {"demographics": ("age", "sex", "education"), "head motion": ("mean_fd",)}
# The pseudo-count that shrinks a site's prevalence towards the global prevalence.
PRIOR_SUBJECT_COUNT = 4


def build_design(subjects: Subjects) -> FloatArray:
    """Build X, of shape [subject, covariate + 1]: the scaled `COVARIATES`, then an intercept.

    A missing value is imputed with the covariate's public centre.
    """
    covariates = subjects.scale_covariates(COVARIATES).nan_to_num().numpy()
    return np.column_stack([covariates, np.ones(len(subjects))])


def compute_cross_products(subjects: Subjects, training_mask: Mask) -> FloatArray:
    """Compute [X y]ᵀ[X y] over the training subjects, where y = label − ½."""
    columns = np.column_stack([build_design(subjects), subjects.labels - 0.5])[training_mask]
    return np.asarray(columns.T @ columns)


def fit_baselines(cross_products: FloatArray) -> dict[str, FloatArray]:
    """Solve the ridge regression w = (XᵀX + I)⁻¹ Xᵀy of each of the `BASELINES` that has data.

    Args:
        cross_products: Summed over sites, of shape [model, covariate + 2, covariate + 2].

    Returns:
        Each baseline's weights, of shape [model, covariate + 1].
    """
    weights = {}
    for name, covariates in BASELINES.items():
        column_mask = np.array([covariate in covariates for covariate in COVARIATES] + [True])
        gram = cross_products[:, :-1, :-1] * column_mask * column_mask[:, None]
        if gram[:, :-1, :-1].any():
            targets = cross_products[:, :-1, -1:] * column_mask[:, None]
            weights[name] = np.linalg.solve(gram + np.eye(len(column_mask)), targets)[..., 0]
    return weights


def compute_site_logits(subjects: Subjects, training_mask: Mask, prevalence: float) -> FloatArray:
    """Score each subject by the logit of their site's prevalence, shrunk towards `prevalence`."""
    _, sites = np.unique(np.array(subjects.table[Column.SITE], dtype=str), return_inverse=True)
    patient_counts = (
        np.bincount(sites, training_mask & (subjects.labels == 1))
        + PRIOR_SUBJECT_COUNT * prevalence
    )
    subject_counts = np.bincount(sites, training_mask) + PRIOR_SUBJECT_COUNT
    return np.asarray(np.log(patient_counts / (subject_counts - patient_counts))[sites])

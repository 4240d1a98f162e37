"""Flag patients whose age, head motion or scan length is outside the model's range."""

import math

import numpy as np

from lgmf_core.features.combat import MIN_BATCH_SCANS
from lgmf_core.features.subjects import LOG_RATIO_BASELINES, Column, Mask, Subjects
from lgmf_core.trained import TrainedModel

RANGE_Z_SCORE = 2.5  # A range's half-width, in standard deviations of the logarithm.
MIN_LOG_STD = 0.1  # For cohorts with a single protocol or age.
DEFAULT_MAX_MOTION_MM = 0.5  # If neither the study nor the cases have head motion.


def compute_covariate_ranges(
    model: TrainedModel, cases: Subjects, trained_mask: Mask
) -> dict[str, tuple[float, float]]:
    """Compute each covariate's (low, high) from the study's moments, or else from the cases'.

    A range always covers the cases in `trained_mask`, because the model was trained on them.
    """
    ranges = {"mean_fd": (0.0, DEFAULT_MAX_MOTION_MM)}
    for name, baseline in LOG_RATIO_BASELINES.items():
        log_ratios = cases.compute_log_ratio(name).numpy()
        observed = log_ratios[np.isfinite(log_ratios)]
        if name in model.global_statistics.log_ratio_moments:
            mean, std = model.global_statistics.log_ratio_moments[name]
            radius = RANGE_Z_SCORE * max(std, MIN_LOG_STD)
        elif len(observed) >= MIN_BATCH_SCANS:
            mean, radius = observed.mean(), RANGE_Z_SCORE * max(observed.std(ddof=1), MIN_LOG_STD)
            radius *= 1 + MIN_BATCH_SCANS / len(observed)  # A small sample understates the std.
        else:
            continue
        bounds = baseline * math.exp(mean - radius), baseline * math.exp(mean + radius)
        values = np.r_[bounds, np.array(cases.table[name], dtype=float)[trained_mask]]
        ranges[name] = float(np.nanmin(values)), float(np.nanmax(values))
    return ranges


def flag_out_of_range(
    patients: Subjects, ranges: dict[str, tuple[float, float]]
) -> dict[str, Mask]:
    """Map each warning to a mask of patients. Low motion and long scans are never flagged."""
    masks: dict[str, Mask] = {}
    for name, (low, high) in ranges.items():
        values = np.array(patients.table[name], dtype=float)
        if name == "age":
            warning = f"Age is outside the usual {low:.0f} to {high:.0f} years."
            masks[warning] = (values < low) | (values > high)
        elif name == Column.TIME_POINTS:
            masks[f"The scan is very short: under {low:.0f} time points."] = values < low
        else:
            masks[f"Head motion is unusually high: over {high:.2f} mm."] = values > high
    return masks

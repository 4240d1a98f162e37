"""A site's test result for the personalised model, the global model and the local baseline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.scoring.personalisation import PersonalisedScores
from lgmf_core.stats import bootstrap
from lgmf_core.stats.bootstrap import IntervalEstimate, StratumArray
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.pages import render_page
from lgmf_core.support.storage import write_atomically
from lgmf_core.trained import TrainedModel

# The keys are the index of `LocalResult.table`, in the order of `PersonalisedScores`.
MODEL_NAMES = {
    "federated": "Personalised model",
    "shared": "Global model",
    "alone": "Local baseline",
}
MIN_BOOTSTRAP_CLASS_SIZE = 10  # With a smaller class, a bootstrap interval is too narrow.


@dataclass(frozen=True)
class LocalResult:
    """AUROCs within scanners and folds on one site's test subjects, with 95% intervals.

    Attributes:
        aurocs: One estimate for each key of `MODEL_NAMES`.
        auroc_difference: The personalised model's AUROC minus the local baseline's, by a paired
            bootstrap. It is empty if a class has fewer than `MIN_BOOTSTRAP_CLASS_SIZE` subjects.
        is_held_out: Whether there is evidence that the subjects did not train the model.
        overlap_note: The statement of that evidence, or of its absence.
    """

    site: str
    control_count: int
    patient_count: int
    aurocs: dict[str, IntervalEstimate]
    auroc_difference: IntervalEstimate
    is_held_out: bool = True
    overlap_note: str = "None of them trained the model that scored them."

    @classmethod
    def from_scores(
        cls, site: str, scores: PersonalisedScores, labels: FloatArray, strata: StratumArray
    ) -> Self:
        """Evaluate `scores`. Only subjects with the same value in `strata` are compared."""
        control_count, patient_count = (int((labels == label).sum()) for label in (0, 1))
        aurocs = {
            name: bootstrap.estimate_small_sample_auroc(logits, labels, strata)
            for name, logits in zip(MODEL_NAMES, scores, strict=True)
        }
        difference = IntervalEstimate(None, None)
        if min(control_count, patient_count) >= MIN_BOOTSTRAP_CLASS_SIZE:
            weights = bootstrap.draw_bootstrap_weights(len(labels))
            personalised_aurocs, baseline_aurocs = (
                bootstrap.compute_resampled_aurocs(logits, labels, strata, weights)
                for logits in (scores.logit, scores.local_baseline_logit)
            )
            difference = bootstrap.compute_percentile_interval(
                personalised_aurocs - baseline_aurocs
            )
        return cls(site, control_count, patient_count, aurocs, difference)

    @property
    def summary(self) -> str:
        """One sentence that compares the personalised model with the local baseline."""
        difference, interval = self.auroc_difference
        if difference is None or interval is None:
            return (
                "Too few subjects were tested here to compare the personalised model with the "
                "local baseline."
            )
        low, high = (round(limit, 2) for limit in interval)  # Judge the limits as they are printed.
        conclusion = "a gain" if low > 0 else "a loss" if high < 0 else "within chance"
        verdict = f", which is {conclusion}" if self.is_held_out else ""
        return (
            "Against the local baseline, the personalised model changes AUROC by "
            f"{difference:+z.2f} ({low:+z.2f} to {high:+z.2f}){verdict}."
        )

    def table(self) -> pd.DataFrame:
        """Return the columns `auroc`, `low` and `high` for each key of `MODEL_NAMES`."""
        rows = [
            (auroc, *(interval or (np.nan, np.nan))) for auroc, interval in self.aurocs.values()
        ]
        index = pd.Index(self.aurocs, name="score")
        return pd.DataFrame(rows, index, ["auroc", "low", "high"], dtype=float)

    def write_page(
        self, path: Path, model: TrainedModel, is_synthetic: bool, calibration: pd.DataFrame | None
    ) -> None:
        """Write the result as an HTML page. Only `assess` supplies a `calibration` table."""
        page = render_page(
            Path(__file__).with_suffix(".html"),
            result=self,
            model=model,
            model_names=MODEL_NAMES,
            privacy_mode=PrivacyMode.from_study(model.study),
            calibration=calibration,
            synthetic=is_synthetic,
            credit=None,
        )
        write_atomically(path, page.encode(), private=True)

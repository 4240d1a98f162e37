"""The results of `Predictor.predict`, as objects, as a table and as an HTML page."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from lgmf_client.prediction.recalibration import Recalibration
from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.scoring.attribution import LOCAL_EFFECT_NAME
from lgmf_core.stats.metrics import Interval
from lgmf_core.stats.verdict import Verdict, classify_auroc_interval, explain_verdict
from lgmf_core.support.pages import render_page
from lgmf_core.support.spreadsheet import write_csv
from lgmf_core.support.storage import write_atomically
from lgmf_core.trained import TrainedModel


class SimilarCase(NamedTuple):
    """A past case, with the cosine similarity of its harmonised features to the patient's."""

    participant_id: str
    diagnosis: str | None
    similarity: float


class Connection(NamedTuple):
    """An edge, with the patient's connectivity as `z_score` and its `effect` on their logit."""

    atlas: str
    regions: tuple[str, str]
    z_score: float
    effect: float


@dataclass(frozen=True)
class Prediction:
    """One patient's score and its explanation.

    Attributes:
        effects: The contribution to the logit of each modality, and of the local cases.
        unusual: Whether the patient is an outlier, whose score is unreliable. `warnings` says why.
    """

    participant_id: str
    probability: float
    effects: dict[str, float]
    connections: list[Connection]
    similar_cases: list[SimilarCase]
    unusual: bool
    warnings: list[str]

    @property
    def weights(self) -> dict[str, float]:
        """Each modality's fraction of the total absolute effect."""
        total = sum(map(abs, self.effects.values())) or 1.0
        return {modality: abs(effect) / total for modality, effect in self.effects.items()}


@dataclass(frozen=True)
class Predictions:
    """The scores of a set of patients.

    Attributes:
        patients: Sorted by identifier.
        prevalence: The prevalence that the probabilities assume, which is also the threshold.
        notes: Messages that apply to all patients.
    """

    patients: list[Prediction]
    model: TrainedModel
    site: str
    prevalence: float
    recalibration: Recalibration | None
    case_count: int
    diagnosed_case_count: int
    notes: list[str]
    synthetic: bool
    credit: str | None

    @property
    def auroc_interval(self) -> Interval | None:
        """The 95% interval of the study's AUROC within sites, if the study estimated it."""
        result = self.model.held_out_result
        return result.within_site_interval if result else None

    @property
    def verdict(self) -> Verdict:
        """The study's verdict. The page and the table name connections only if the model works."""
        return classify_auroc_interval(self.auroc_interval)

    @property
    def verdict_statement(self) -> str:
        """The verdict, its reason, and the study's AUROC with its interval."""
        statement, result = explain_verdict(self.auroc_interval), self.model.held_out_result
        if result is None:
            return f"{statement} The model's file holds no test result."
        if result.within_site_auroc is None or self.auroc_interval is None:
            return statement
        mode, (low, high) = PrivacyMode.from_study(self.model.study), self.auroc_interval
        return (
            f"{statement} The study tested {'the global model' if mode.is_private else 'it'} on "
            f"{mode.count_prefix}{result.subject_count:,} held-out subjects: AUROC within sites "
            f"was {result.within_site_auroc:.2f} (95% interval {low:.2f} to {high:.2f})."
        )

    def table(self) -> pd.DataFrame:
        """Return one row per patient."""
        return pd.DataFrame([self._build_row(patient) for patient in self.patients])

    def write_csv(self, path: Path | str) -> None:
        """Write `table()` with owner-only permissions."""
        write_csv(self.table(), Path(path), private=True)

    def write_page(self, path: Path | str) -> None:
        """Write a self-contained HTML page with owner-only permissions."""
        template_path = Path(__file__).with_name("page.html")
        page = render_page(
            template_path,
            privacy_mode=PrivacyMode.from_study(self.model.study),
            local_effect_name=LOCAL_EFFECT_NAME,
            verdict=self.verdict,
            verdict_statement=self.verdict_statement,
            **vars(self),
        )
        write_atomically(Path(path), page.encode(), private=True)

    def _build_row(self, patient: Prediction) -> dict[str, object]:
        row: dict[str, object] = {
            "participant_id": patient.participant_id,
            "probability": patient.probability,
            "above_threshold": patient.probability > self.prevalence,
            "unusual": patient.unusual,
            "warnings": " ".join(patient.warnings),
        }
        for modality, weight in patient.weights.items():
            row[f"weight_{modality.replace(' ', '_')}"] = round(weight, 4)
        for rank, case in enumerate(patient.similar_cases, 1):
            row[f"similar_{rank}"] = case.participant_id
            row[f"similar_{rank}_diagnosis"] = case.diagnosis
            row[f"similar_{rank}_similarity"] = round(case.similarity, 4)
        is_shown = self.verdict == Verdict.WORKS
        for rank, connection in enumerate(patient.connections, 1):
            row[f"connection_{rank}"] = " to ".join(connection.regions) if is_shown else None
            row[f"connection_{rank}_effect"] = round(connection.effect, 4) if is_shown else None
        result, (low, high) = self.model.held_out_result, self.auroc_interval or (None, None)
        return row | {
            "model_verdict": str(self.verdict),
            "model_auroc": result.within_site_auroc if result else None,
            "model_auroc_low": low,
            "model_auroc_high": high,
        }

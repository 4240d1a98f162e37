"""The results of a study. All of them are aggregates: none describes an individual subject."""

import statistics
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

import pandas as pd
from pydantic import TypeAdapter

from lgmf_core.privacy.accounting import compose_mu_squared, compute_epsilon
from lgmf_core.protocol.plan import Plan
from lgmf_core.stats.verdict import Verdict
from lgmf_core.support.errors import LgmfError
from lgmf_core.trained import TrainedModel
from lgmf_server.aggregation.client_manager import describe_ban
from lgmf_server.aggregation.journal import Journal
from lgmf_server.aggregation.planning import ValidatedPlan
from lgmf_server.analyses.classification import ClassificationResult
from lgmf_server.analyses.context import AnalysisResult, StepFailures
from lgmf_server.analyses.evaluation import EvaluationResult
from lgmf_server.analyses.interpretation.findings import Interpretation
from lgmf_server.analyses.model_fitting import TrainingHistory

FORMAT_VERSION = 1
PACKAGES = ("lgmf", "flwr", "torch", "torch-geometric", "opacus", "numpy", "scipy")


def dump_by_alias(value: object) -> Any:
    """Convert a dataclass to nested dictionaries whose keys are the fields' stored names.

    A field's stored name is its `Field(alias=...)`, if it has one. None is returned unchanged.
    """
    return TypeAdapter(type(value)).dump_python(value, by_alias=True)


@dataclass(frozen=True)
class Outcome:
    """Everything that a finished study produced.

    Attributes:
        validated_plan: The plan, with each site's description.
        results: The result of each analysis that succeeded, by its name.
        failures: The optional steps that failed.
        notes: Warnings about differences between the sites' data, and about banned sites.
        seconds_per_round: The median round durations of the trained models, summed.
        bytes_per_site: The traffic per site, from the journal.
        mu_squared: The composed Gaussian-DP μ² that the run spent, or zero without DP.
        is_simulated: Whether the run was a simulation. Its noise is seeded, so it protects nobody.
    """

    validated_plan: ValidatedPlan
    results: dict[str, AnalysisResult]
    failures: StepFailures
    notes: list[str]
    seconds_per_round: float
    bytes_per_site: int
    mu_squared: float
    is_simulated: bool = False

    @classmethod
    def from_results(
        cls,
        validated_plan: ValidatedPlan,
        results: dict[str, AnalysisResult],
        failures: StepFailures,
        journal: Journal,
    ) -> Self:
        """Combine `results` with the durations, traffic and privacy cost in `journal`."""
        # The journal labels of the linear model's, the component model's and the GNN's rounds.
        labels = (
            "direct round",
            "linear round",
            "readout round",
            "component round",
            "graph round",
            "gnn round",
        )
        stage_durations = filter(None, map(journal.get_durations, labels))
        return cls(
            validated_plan,
            results,
            failures,
            notes=[*validated_plan.notes, *map(describe_ban, journal.get_banned_sites())],
            seconds_per_round=sum(map(statistics.median, stage_durations)),
            bytes_per_site=journal.get_bytes_per_site(),
            mu_squared=compose_mu_squared(journal.get_entries()),
        )

    @property
    def plan(self) -> Plan:
        return self.validated_plan.plan

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables of all analyses, by name."""
        return {**result.tables for result in self.results.values()}

    @property
    def classification(self) -> ClassificationResult | None:
        for result in self.results.values():
            if isinstance(result, ClassificationResult):
                return result
        return None

    @property
    def model(self) -> TrainedModel:
        """The final model. Raises `LgmfError` if the study ran no classification."""
        if self.classification is None:
            raise LgmfError("The study trained no model. Add `classification` to its `analyses`.")
        return self.classification.model

    @property
    def histories(self) -> list[TrainingHistory]:
        return self.classification.histories if self.classification else []

    @property
    def evaluation(self) -> EvaluationResult | None:
        return self.classification.evaluation if self.classification else None

    @property
    def verdict(self) -> Verdict | None:
        """Whether the model works, or None if the study trained none."""
        if self.classification is None:
            return None
        return self.evaluation.verdict if self.evaluation else Verdict.CANNOT_BE_JUDGED

    @property
    def interpretation(self) -> Interpretation | None:
        return self.classification.interpretation if self.classification else None

    @property
    def epsilon(self) -> float | None:
        """The ε of all the run's models composed, or None without DP."""
        study, model_count = self.plan.study, len(self.histories)
        if not self.plan.budget or model_count <= 1:
            return study.epsilon
        return compute_epsilon(self.plan.budget * model_count, delta=study.privacy.delta)

    @property
    def privacy_statement(self) -> str:
        """The DP guarantee, or its absence, in a sentence or two."""
        study = self.plan.study
        if self.epsilon is None:
            return "Run without differential privacy."
        level = f"ε = {study.epsilon:g}"
        if len(self.histories) > 1:
            level += f" for each model and ε = {self.epsilon:.1f} for the run"
        level += f" (δ = {study.privacy.delta:g})"
        if self.is_simulated:
            return f"Simulated with the noise of {level}. It is seeded, so there is no guarantee."
        return f"Differentially private at {level}."

    @property
    def scope_statement(self) -> str:
        """Which model was tested, if it is not the personalised model that each site uses."""
        if not self.plan.study.private:
            return ""
        return (
            "These metrics are of the global model alone. Those of each site's personalised model "
            "are in its results directory."
        )

    @property
    def motion_statement(self) -> str:
        """Whether head motion could confound the test result."""
        if self.evaluation and (auroc := self.evaluation.motion_matched_auroc) is not None:
            return f"Among pairs matched for head motion, AUROC is {auroc:.3f}."
        participants = self.tables.get("participants", pd.DataFrame(columns=["measure", "mean"]))
        reported_measures = set(participants.dropna(subset="mean")["measure"])
        if "mean_fd" in reported_measures:
            reason = (
                "the privacy budget does not cover it" if self.mu_squared else "too few pairs match"
            )
            return f"Head motion is known, but no AUROC is matched for it: {reason}."
        if "participants" in self.tables and not self.mu_squared:
            return (
                "Head motion is unknown, or known for too few to show, so it may account for this "
                "result. A participants table gives it as mean_fd."
            )
        return (
            "No AUROC is matched for head motion. If motion is unknown, it may explain this result."
        )

    def metrics(self) -> dict[str, Any]:
        """Return the contents of metrics.json."""
        study, evaluation = self.plan.study, self.evaluation
        delta = study.privacy.delta
        spent_epsilon = compute_epsilon(self.mu_squared, delta=delta) if self.mu_squared else None
        metrics: dict[str, Any] = {
            "format": FORMAT_VERSION,
            "synthetic": self.validated_plan.is_synthetic,
            "simulated": self.is_simulated,
            "model": study.model.name if self.classification else None,
            "split": study.evaluation.split,
            "sites": len(self.validated_plan.sites),
            "subjects": self.validated_plan.subject_count,
            "rounds": self.histories[-1].rounds if self.histories else 0,
            "seconds_per_round": self.seconds_per_round,
            "bytes_per_site": self.bytes_per_site,
            "verdict": self.verdict and str(self.verdict),
            "auroc": None,
            "epsilon_per_model": study.epsilon,
            "epsilon": self.epsilon,
            "epsilon_spent": spent_epsilon,
            "delta": delta if self.epsilon else None,
            "secure_aggregation": self.plan.is_masked,
            "left_out": self.plan.disabled_options,
            "notes": self.notes,
            "failed": dict(self.failures),
        }
        if evaluation:
            fields = dump_by_alias(evaluation)
            metrics |= fields.pop("overall") | fields
        if (runs := self.tables.get("permutations")) is not None:
            metrics["permutation_p"] = float((runs["auroc"] >= runs["auroc"][0]).mean())
        return metrics | {
            "interpretation": dump_by_alias(self.interpretation),
            "models": [dump_by_alias(history) for history in self.histories],
            "versions": {package: version(package) for package in PACKAGES},
        }

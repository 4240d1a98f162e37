"""A study resolved for its privacy mode: with or without differential privacy (DP).

The DP guarantee holds only if each subject's contribution depends on their own record, public
constants and earlier releases. A site derives the mode from the study itself, so no query can
change it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from lgmf_core.models.encoders.encoder import Encoder, load_encoder
from lgmf_core.models.inputs import Windowing
from lgmf_core.privacy.accounting import compute_budget
from lgmf_core.study import Model, Split, Study


@dataclass(frozen=True)
class PrivacyMode:
    """Everything that follows from a study's settings and from whether it sets an ε.

    Attributes:
        study: The study as it runs, without the options that DP cannot support.
        disabled_options: Descriptions of the requested options that were removed.
    """

    study: Study
    disabled_options: tuple[str, ...] = ()

    @classmethod
    def from_study(cls, requested_study: Study) -> Self:
        return (
            cls(*_disable_non_private_options(requested_study))
            if requested_study.private
            else cls(requested_study)
        )

    @property
    def is_private(self) -> bool:
        """Whether DP applies. If so, no subject's term may depend on another subject's record."""
        return self.study.private

    @cached_property
    def budget(self) -> float:
        """The Gaussian-DP μ² that each model may spend, or zero without DP."""
        epsilon = self.study.epsilon
        return compute_budget(epsilon=epsilon, delta=self.study.privacy.delta) if epsilon else 0.0

    @property
    def description(self) -> str:
        """The guarantee, as the end of the sentence "Trained ..."."""
        if not self.is_private:
            return "without differential privacy"
        epsilon, delta = self.study.epsilon, self.study.privacy.delta
        return f"privately, at ε = {epsilon:g} and δ = {delta:g} for each model"

    @property
    def count_prefix(self) -> str:
        """The word that precedes an aggregated count, which is noised under DP."""
        return "about " if self.is_private else ""

    @property
    def residual_penalty(self) -> float:
        """The local residual model's ridge penalty. A noised global model leaves more to fit."""
        return 1.0 if self.is_private else 10.0

    @cached_property
    def encoder(self) -> type[Encoder] | None:
        """The encoder class. It loads on first use, so a site's policy can refuse its name."""
        name = self.study.model.encoder_name
        return load_encoder(name) if name else None

    @property
    def windowing(self) -> Windowing | None:
        """The encoder's time windows, with the study's `model.window_seconds` applied."""
        default = self.encoder.windowing if self.encoder else None
        window_seconds = self.study.model.window_seconds
        return default and default._replace(seconds=window_seconds or default.seconds)

    @property
    def has_linear_model(self) -> bool:
        """Whether one weight is fitted per feature, which noised aggregates cannot support."""
        return self.study.model.has_linear_model and not self.is_private

    @property
    def has_component_model(self) -> bool:
        """Whether a linear model is fitted on component pairs. Under DP it is the only one."""
        model = self.study.model
        replaces_linear_model = model.has_linear_model and self.is_private
        return model.components > 0 and (model.name == "lgmf" or replaces_linear_model)

    @property
    def validates_gnn(self) -> bool:
        """Whether the GNN is validated. Under DP the component model's calibration is reused."""
        return not (self.is_private and self.has_component_model)


def _disable_non_private_options(study: Study) -> tuple[Study, tuple[str, ...]]:
    model, evaluation = study.model, study.evaluation
    has_gnn = model.name == "lgmf" and (study.privacy.graph_path or not model.direct_path)
    # Each option: whether the study uses it, its description, and the settings that disable it.
    options: list[tuple[bool, str, dict[str, object]]] = [
        (study.brain_age.enabled, "the brain-age encoder", {"brain_age.enabled": False}),
        (
            model.has_linear_model and not model.components,
            "a weight for every connection",
            {"model.components": Model().components},
        ),
        (
            model.name == "lgmf" and not has_gnn,
            "the graph model and its prototypes",
            {"model.name": "linear"},
        ),
        (
            has_gnn,
            "HSIC, modality similarity and the site adversary",
            {f"losses.{name}": 0 for name in ("hsic", "similarity", "adversary")},
        ),
        (
            (has_gnn or model.name not in ("lgmf", "linear"))
            and study.training.local_step_count > 1,
            "extra local steps",
            {"training.local_steps": 1},
        ),
        (bool(evaluation.breakdown), "the breakdown of results", {"evaluation.breakdown": {}}),
        (evaluation.severity is not None, "score by severity", {"evaluation.severity": None}),
        (
            evaluation.split != Split.NONE,
            "results by site, and the baselines of site and head motion",
            {},
        ),
    ]
    used_options = [(name, settings) for is_used, name, settings in options if is_used]
    changes = {key: value for _, settings in used_options for key, value in settings.items()}
    if study.data.anatomy == "all":  # Anatomy stays local, so missing columns need not stop a site.
        changes["data.anatomy"] = "shared"
    return study.changed(changes), tuple(name for name, _ in used_options)

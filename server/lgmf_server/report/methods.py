"""A methods paragraph, generated from the settings, the data and the steps that finished."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import NamedTuple

from lgmf_core.features.global_statistics import get_preserved_covariates
from lgmf_core.regions.atlas import YEO_NETWORK_ALIASES
from lgmf_core.study import Split
from lgmf_core.trained import TrainedModel
from lgmf_server.analyses.effects import EffectsResult
from lgmf_server.analyses.interpretation.pathways import list_screened_features
from lgmf_server.outcome import PACKAGES, Outcome

COVARIATE_NAMES = {"age": "age", "sex": "sex", "education": "education", "mean_fd": "head motion"}
REFERENCES = {
    "lgmf": "An objective quantitative diagnosis of depression using a local-to-global multimodal "
    "fusion graph neural network. Liu et al. 2024, Patterns.",
    "tagcn": "Temporal-adaptive graph convolutional network for automated identification of major "
    "depressive disorder using resting-state fMRI. Yao et al. 2020, MLMI.",
    "flower": "Flower: a friendly federated learning research framework. Beutel et al. 2020.",
    "secure_aggregation": "Practical secure aggregation for privacy-preserving machine learning. "
    "Bonawitz et al. 2017, ACM CCS.",
    "privacy": "Gaussian differential privacy. Dong, Roth and Su 2022, J R Stat Soc B.",
    "combat": "Adjusting batch effects in microarray expression data using empirical Bayes "
    "methods. Johnson, Li and Rabinovic 2007, Biostatistics.",
    "fdr": "Controlling the false discovery rate: a practical and powerful approach to multiple "
    "testing. Benjamini and Hochberg 1995, J R Stat Soc B.",
    "heterogeneity": "Quantifying heterogeneity in a meta-analysis. Higgins and Thompson 2002, "
    "Stat Med.",
    "networks": "The organization of the human cerebral cortex estimated by intrinsic functional "
    "connectivity. Yeo et al. 2011, J Neurophysiol.",
    "decision": "Decision curve analysis: a novel method for evaluating prediction models. "
    "Vickers and Elkin 2006, Med Decis Making.",
}


class MethodsSection(NamedTuple):
    paragraph: str
    references: list[str]


class _Citations(list[str]):
    """Keys of `REFERENCES` in order of first citation. A call returns the key's marker: "[1]"."""

    def __call__(self, key: str) -> str:
        if key not in self:
            self.append(key)
        return f"[{self.index(key) + 1}]"


def build_methods_section(outcome: Outcome) -> MethodsSection:
    """Write the methods paragraph, and list the references that it cites."""
    cite = _Citations()
    describers = (
        _describe_cohort,
        _describe_federation,
        _describe_effects,
        _describe_model,
        _describe_evaluation,
    )
    sentences = [sentence for describe in describers for sentence in describe(outcome, cite)]
    versions = _join_with_and([f"{package} {version(package)}" for package in PACKAGES])
    sentences.append(f"The software was {versions}, and the seed {outcome.plan.study.seed}.")
    return MethodsSection(" ".join(sentences), [REFERENCES[key] for key in cite])


def format_methods_text(outcome: Outcome) -> str:
    """Return the contents of methods.txt."""
    paragraph, references = build_methods_section(outcome)
    reference_lines = [f"[{number}] {reference}" for number, reference in enumerate(references, 1)]
    return "\n".join([paragraph, "", *reference_lines, ""])


def describe_test_split(outcome: Outcome) -> str:
    """Return the end of the sentence "It was tested on participants ...", if there was a test."""
    evaluation = outcome.plan.study.evaluation
    fold_count = sum(fold.has_test for fold in outcome.plan.folds)
    return {
        Split.HOLDOUT: "held out from every site",
        Split.CV: f"in {fold_count}-fold cross-validation",
        Split.LOSO: "with each site left out in turn",
        Split.EXTERNAL: f"at {evaluation.external_site}, which was left out of training",
    }.get(evaluation.split, "")


def _describe_cohort(outcome: Outcome, citations: _Citations) -> Iterator[str]:
    study, layout, validated_plan = outcome.plan.study, outcome.plan.layout, outcome.validated_plan
    yield (
        f"We compared “{study.task.positive_name}” with “{study.task.negative_name}” among "
        f"{validated_plan.subject_count:,} {'synthetic ' * validated_plan.is_synthetic}"
        f"participants listed at {_format_count(len(validated_plan.sites), 'site')}."
    )
    if max_mean_fd := study.data.max_mean_fd:
        yield (
            f"Anyone with a recorded mean framewise displacement that exceeded {max_mean_fd:g} mm "
            "was excluded."
        )
    atlases = _join_with_and(
        [f"{name} ({atlas.region_count} regions)" for name, atlas in layout.atlases.items()]
    )
    anatomy = f", and anatomy by {_format_count(len(layout.anatomy), 'feature')}" * bool(
        layout.anatomy
    )
    yield f"Functional connectivity was measured in {atlases}{anatomy}."
    if matrix_site_count := sum(
        bool(site.connectivity_only) for site in validated_plan.sites.values()
    ):
        yield f"It was supplied as matrices by {_format_count(matrix_site_count, 'site')}."


def _describe_federation(outcome: Outcome, citations: _Citations) -> Iterator[str]:
    plan = outcome.plan
    deployment = "simulated on one machine" if outcome.is_simulated else "run between the sites"
    yield f"The federated analysis was {deployment} with LGMF on Flower {citations('flower')}."
    if plan.is_masked:
        citation = citations("secure_aggregation")
        yield f"Sites' statistics were summed by secure aggregation {citation}."
    else:
        yield "Sites' statistics were summed without secure aggregation."
    if outcome.mu_squared:
        yield (
            "Every sum had Gaussian noise, scaled to the replacement of one participant's record "
            f"and composed exactly {citations('privacy')}."
        )
    yield outcome.privacy_statement


def _describe_effects(outcome: Outcome, citations: _Citations) -> Iterator[str]:
    effects = outcome.results.get("effects")
    if not isinstance(effects, EffectsResult) or effects.required_subject_count:
        return
    names = [COVARIATE_NAMES[name] for name in effects.covariates]
    has_networks = effects.tables["networks"]["first"].isin(YEO_NETWORK_ALIASES).any()
    scope = (
        f"between and within networks {citations('networks')}"
        if has_networks
        else "over all regions"
    )
    if effects.uses_matched_pairs:
        # Under DP the coordinator cannot tell an absent covariate from one that noise hides.
        is_recorded = bool(_list_recorded_covariates(outcome))
        matched = _join_with_and(names) if is_recorded else "any demographics"
        yield (
            f"Mean connectivity (Fisher's z) {scope} was compared in pairs of participants from "
            f"one scanner, matched where known for {matched}. Each pair's "
            "difference was clipped, and the 95% intervals of Cohen's d include the noise."
        )
    else:
        terms = _join_with_and(["diagnosis", *names, "an intercept for each scanner"])
        missing_clause = "; a scanner that mostly lacked a covariate was kept" * bool(names)
        yield (
            f"Each feature, and mean connectivity (Fisher's z) {scope}, was fitted by least "
            f"squares on {terms}, in complete cases{missing_clause}. "
            "Cohen's d is the adjusted difference over the residual standard deviation. "
            f"Heterogeneity of the sites' Hedges' g is given as I² {citations('heterogeneity')}."
        )
    yield f"The false discovery rate was controlled within each table {citations('fdr')}."


def _describe_model(outcome: Outcome, citations: _Citations) -> Iterator[str]:
    if outcome.classification is None:
        return
    study, model, history = outcome.plan.study, outcome.model, outcome.histories[-1]
    harmonisation = study.harmonisation
    yield f"The classifier's input was {_describe_input(outcome)}."
    if harmonisation.combat and not study.private:
        covariates = _join_with_and(
            [COVARIATE_NAMES[name] for name in _list_combat_covariates(model)]
        )
        preserved_clause = f", preserving the effects of {covariates}" * bool(covariates)
        yield (
            f"The features were harmonised between scanners by ComBat {citations('combat')}, "
            f"fitted on training participants{preserved_clause}."
        )
    # An untrained GNN adds nothing to the logit, which is then its linear component model's.
    has_gnn = bool(model.graph_model and history.rounds)
    name, submodels = study.model.name, ["a linear model"] * bool(model.linear_model or not has_gnn)
    if has_gnn:
        citation = f" {citations(name)}" if name in ("lgmf", "tagcn") else ""
        submodels.append(
            f"a graph neural network ({'LGMF-GNN' if name == 'lgmf' else name}{citation})"
        )
    weight_clause = (
        f", which had an ensemble weight of {model.ensemble_weight:.0%}"
        if len(submodels) > 1
        else ""
    )
    yield f"The global model was {' combined with '.join(submodels)}{weight_clause}."
    if has_gnn:
        yield from _describe_encoder(outcome)
    elif model.graph_model:
        yield "A graph neural network was not trained, because its first gradient showed no effect."
    if history.rounds:
        subject = "The network" if model.graph_model else "It"
        yield f"{subject} was trained for {_format_count(history.rounds, 'round')}."
    yield "Every choice was made without test participants."
    if screened_count := len(list_screened_features(model)):
        yield (
            f"It had {_format_count(screened_count, 'screened feature')}, selected among the "
            "training participants."
        )
    personalisations = [
        description
        for description, is_used in (
            ("a calibration for each scanner", harmonisation.combat),
            (
                "a correction for head motion where that was known",
                harmonisation.motion and "mean_fd" in _list_recorded_covariates(outcome),
            ),
            ("a residual model fitted to its own training participants", study.model.site_term),
        )
        if is_used
    ]
    if personalisations:
        caveat = ", which the test results exclude" * study.private
        yield f"Each site's personalised model added {_join_with_and(personalisations)}{caveat}."


def _describe_input(outcome: Outcome) -> str:
    connectivity, model = outcome.plan.study.data.connectivity, outcome.model
    if connectivity == "correlation":
        text = "each scan's correlations as Fisher's z"
    else:
        text = "the square root of each scan's shrunk correlation matrix"
    if connectivity == "steady_root" and _has_time_series(outcome):
        text += ", with every volume of a time series scaled to one length"
    if model.global_statistics.restrict_layout(model.layout).has_regional_features:
        text += ", and each region's amplitude and smoothness"
    return text


def _describe_encoder(outcome: Outcome) -> Iterator[str]:
    study = outcome.plan.study
    if study.model.encoder_name != "temporal_gnn":
        return
    if not outcome.histories[-1].rounds:
        yield (
            "The network's first noised gradient showed no significant connection, so the network "
            "was not trained, and the scores come from a linear model on components."
        )
        return
    if _has_time_series(outcome):
        yield (
            "The network's encoder convolved each time series with learned filters. Their lagged "
            "covariances, the covariances of the signals' amplitudes and the connectivity formed "
            "the edge features and the learned adjacency."
        )
    else:
        yield "The network's edge features and learned adjacency came from the connectivity alone."
    yield "A sparse linear readout of the edge features was trained by mirror descent."


def _has_time_series(outcome: Outcome) -> bool:
    atlases = outcome.plan.layout.atlases.keys()
    return any(atlases - site.connectivity_only for site in outcome.validated_plan.sites.values())


def _list_combat_covariates(model: TrainedModel) -> list[str]:
    """Return the preserved covariates that have a slope. One that nobody recorded has none."""
    blocks = model.global_statistics.combat_parameters.values()
    names = get_preserved_covariates(model.study.harmonisation)
    return [
        name
        for row, name in enumerate(names)
        if any(
            (abs(block.slopes[row]) > 1e-9 * block.scale)[block.scale > 0].any() for block in blocks
        )
    ]


def _list_recorded_covariates(outcome: Outcome) -> set[str]:
    """Return the covariates that a released aggregate shows to have been recorded."""
    names = set(outcome.model.global_statistics.log_ratio_moments if outcome.classification else ())
    if (table := outcome.tables.get("participants")) is not None:
        names |= set(table.dropna(subset="mean")["measure"].replace("male", "sex"))
    return names & COVARIATE_NAMES.keys()


def _describe_evaluation(outcome: Outcome, citations: _Citations) -> Iterator[str]:
    if (evaluation := outcome.evaluation) is None:
        return
    has_motion_matching = evaluation.motion_matched_auroc is not None
    yield (
        f"It was tested on participants {describe_test_split(outcome)}. The main measure was the "
        "area under the ROC curve over pairs from one scanner"
        f"{', repeated over pairs matched for head motion' * has_motion_matching}."
    )
    if evaluation.overall.intervals:
        yield "Proportions have Wilson's 95% intervals."
    if evaluation.overall.decision_curve:
        yield f"Net benefit is shown as a decision curve {citations('decision')}."
    if outcome.mu_squared:
        yield "Intervals include the noise, and statistics that it would decide were withheld."
    if (runs := outcome.tables.get("permutations")) is not None:
        yield (
            "For a permutation test, training and testing were repeated "
            f"{_format_count(len(runs) - 1, 'time')} with the labels shuffled within each scanner."
        )


def _join_with_and(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _format_count(item_count: int, noun: str) -> str:
    return f"{item_count:,} {noun}{'s' * (item_count != 1)}"

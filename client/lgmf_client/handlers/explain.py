"""Handlers that explain the trained models, on their test subjects."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import normalize

from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_client.handlers.held_out import HeldOutEvaluator, get_result_column
from lgmf_core.features.connectivity import sum_edge_directions
from lgmf_core.features.harmonisation import Harmoniser
from lgmf_core.features.preprocessing import CPU, PreprocessedSubjects, split_into_chunks
from lgmf_core.features.splits import IntArray, hash_subjects
from lgmf_core.features.subjects import Column, Mask, Subjects
from lgmf_core.models.lgmf_gnn import DEMOGRAPHICS
from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.protocol import messages
from lgmf_core.protocol.messages import AggregateResult, ExplanationSums, GroupContrast
from lgmf_core.regions.naming import group_anatomy_features
from lgmf_core.scoring.attribution import (
    LOCAL_EFFECT_NAME,
    Attribution,
    Explainer,
    get_model_modalities,
)
from lgmf_core.stats.histograms import FloatArray, count_concordant_pairs
from lgmf_core.study import Split
from lgmf_core.trained import TrainedModel

# Z-scores are clamped, so that one failed measurement cannot dominate a group comparison.
MAX_Z_SCORE = 5.0


class Stratum(NamedTuple):
    """Subjects with the same scanner and model. Labels are compared only within a stratum."""

    explainer: Explainer
    preprocessed: PreprocessedSubjects
    membership: FloatArray  # [subset, subject], one-hot
    local_effects: FloatArray  # [subject]: the personalised logit minus the global logit

    @property
    def centred_labels(self) -> FloatArray:
        labels = self.preprocessed.subjects.labels
        return labels - float(labels.mean())


@handle_query.register
def handle_explanation(query: messages.ExplanationQuery, context: QueryContext) -> ExplanationSums:
    """Accumulate group contrasts, attributions and batch effects over all strata."""
    evaluator = context.get_state(HeldOutEvaluator)
    sums = _build_zero_sums(evaluator.models[-1], query.subset_count)
    logits, anatomy_effects, tables = [], [], []
    for stratum in _iter_strata(evaluator, query.subset_count):
        attribution = stratum.explainer.explain_subjects(stratum.preprocessed)
        _add_contrasts(sums, stratum, attribution)
        _add_modality_effects(sums, stratum, attribution)
        _add_site_effects(sums, stratum)
        logits.append(attribution.scores.logit)
        anatomy_effects.append(attribution.feature_effects.get("anatomy", torch.empty(0)))
        tables.append(stratum.preprocessed.subjects.table)
    if tables and (feature_names := context.plan.layout.anatomy):
        effects = torch.cat(anatomy_effects).numpy()
        family_effects = [
            effects[:, columns].sum(1) for columns in group_anatomy_features(feature_names).values()
        ]
        _add_ablation_pairs(sums, pd.concat(tables), np.concatenate(logits), family_effects)
    return sums


@handle_query.register
def handle_edge_signs(query: messages.EdgeSignQuery, context: QueryContext) -> AggregateResult:
    """Sum one and the signs of some edges over the last test set: [subset, label, 1 + edge]."""
    evaluator, last = context.get_state(HeldOutEvaluator), len(context.stage_config.models) - 1
    _, padded, subject_rows = evaluator.preprocess_padded_subjects(last)
    test_mask, subjects = evaluator.splits[last].test_mask, evaluator.subjects
    edges = padded.linear_features[:, list(query.edge_indices)]
    signs = edges.nan_to_num().sign().cpu().numpy()[subject_rows[test_mask]]
    vectors = np.column_stack([np.ones(len(signs)), signs]) * query.entry_scale
    subsets = hash_subjects(subjects, evaluator.study, "stability")[test_mask] % query.subset_count
    sums = np.zeros((query.subset_count, 2, 1 + len(query.edge_indices)))
    np.add.at(sums, (subsets, subjects.labels[test_mask].astype(int)), vectors)
    return AggregateResult(values=sums)


@handle_query.register
def handle_severity(query: messages.SeverityQuery, context: QueryContext) -> AggregateResult:
    """Sum the outer products of (1, severity, probability), as [label, severity bin, 3, 3]."""
    results = context.get_state(HeldOutEvaluator).results
    column = context.study.evaluation.severity or ""
    sums = np.zeros((2, len(query.bins.centres), 3, 3))
    for name in [name for name in results if name.casefold() == column.casefold()][:1]:
        text = results[name].astype("string").str.replace(",", ".")
        severity = np.array(pd.to_numeric(text, errors="coerce"), dtype=float)
        valid_mask = (severity >= 0) & (severity <= query.max_severity)
        probability = expit(get_result_column(results, "logit"))
        terms = np.stack([np.ones(len(valid_mask)), severity, probability], 1)
        bins = np.abs(severity[valid_mask, None] - query.bins.centres).argmin(1)
        labels = get_result_column(results, "label")[valid_mask].astype(int)
        np.add.at(sums, (labels, bins), terms[valid_mask, :, None] * terms[valid_mask, None])
    return AggregateResult(values=sums)


def _iter_strata(evaluator: HeldOutEvaluator, subset_count: int) -> Iterator[Stratum]:
    """Yield the test subjects' strata or, if no model has a test set, the training subjects'."""
    subjects = evaluator.subjects
    model_indices = np.full(len(subjects), -1)  # One per subject, so that none is counted twice.
    for model_index, mask in evaluator.iter_test_masks():
        model_indices[mask] = model_index
    if not any(model.fold.has_test for model in evaluator.models):
        model_indices[subjects.labelled_mask] = 0
    subsets = _get_subset_keys(subjects, evaluator, model_indices) % subset_count
    batches = np.array(subjects.table[Column.BATCH], dtype=str)
    local_effects = np.zeros(len(subjects))
    if len(results := evaluator.results):
        global_logits = get_result_column(results, "shared")
        local_effects[model_indices >= 0] = get_result_column(results, "logit") - global_logits
    for model_index in np.unique(model_indices[model_indices >= 0]):
        explainer = evaluator.get_explainer(model_index, CPU)
        for batch in np.unique(batches[model_indices == model_index]):
            mask = (model_indices == model_index) & (batches == batch)
            preprocessed = explainer.preprocess_subjects(subjects.select_rows(mask))
            membership = np.eye(subset_count)[:, subsets[mask]]
            yield Stratum(explainer, preprocessed, membership, local_effects[mask])


def _get_subset_keys(
    subjects: Subjects, evaluator: HeldOutEvaluator, model_indices: IntArray
) -> IntArray:
    """Use the folds or a hash, never left-out sites: a subset's sum would be a single site's."""
    if evaluator.study.evaluation.split == Split.CV:
        return model_indices
    return hash_subjects(subjects, evaluator.study, "stability")


def _build_zero_sums(model: TrainedModel, subset_count: int) -> ExplanationSums:
    """Allocate every array, because a site without test subjects must send the same schema."""
    layout, settings = model.layout, model.study.model
    sizes = {block.name: block.size for block in layout.blocks}

    def build_contrasts(names: list[str]) -> dict[str, GroupContrast]:
        return {
            name: GroupContrast(
                cross_products=np.zeros((subset_count, sizes[name])),
                null_variance=np.zeros(sizes[name]),
            )
            for name in names
        }

    edge_blocks = [block.name for block in layout.blocks if block.kind == "edges"]
    encoder = PrivacyMode.from_study(model.study).encoder
    learns_adjacency = encoder and encoder.learns_adjacency
    attention_keys = [*layout.modalities, "common"] if settings.name == "lgmf" else []
    return ExplanationSums(
        subject_counts=np.zeros((subset_count, 2)),
        label_sum_of_squares=np.zeros(1),
        measured_contrasts=build_contrasts(edge_blocks + ["anatomy"] * bool(layout.anatomy)),
        learned_contrasts=build_contrasts(edge_blocks if learns_adjacency else []),
        edge_effects={name: np.zeros(sizes[name]) for name in edge_blocks},
        modality_effects={
            modality: np.zeros(subset_count)
            for modality in [*get_model_modalities(model), LOCAL_EFFECT_NAME]
        },
        attention={key: np.zeros(subset_count) for key in attention_keys},
        pair_counts=np.zeros((1 + len(group_anatomy_features(layout.anatomy)), 2)),
        site_effects={name: np.zeros((2, 4)) for name in sizes},
    )


def _add_contrasts(sums: ExplanationSums, stratum: Stratum, attribution: Attribution) -> None:
    labels, preprocessed = stratum.centred_labels, stratum.preprocessed
    sums.label_sum_of_squares[:] += labels @ labels
    adjusted = preprocessed.harmoniser(preprocessed.subjects, remove_covariates=True)
    for name, contrast in sums.measured_contrasts.items():
        values = adjusted[name].clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        _add_contrast(contrast, stratum, values)
    for branch_index, contrast in enumerate(sums.learned_contrasts.values()):
        _add_contrast(contrast, stratum, _compute_learned_connectivity(stratum, branch_index))
    for name, total in sums.edge_effects.items():
        total += labels @ attribution.feature_effects[name].numpy()


def _add_contrast(contrast: GroupContrast, stratum: Stratum, values: Tensor) -> None:
    labels, centred = stratum.centred_labels, (values - values.mean(0)).numpy()
    contrast.cross_products[:] += (stratum.membership * labels).astype(np.float32) @ centred
    contrast.null_variance[:] += (
        labels @ labels * np.square(centred).sum(0) / max(len(labels) - 1, 1)
    )


@torch.no_grad()
def _compute_learned_connectivity(stratum: Stratum, branch_index: int) -> Tensor:
    """Return [subject, edge]: the mean of both directions, on the scale of the paper's A."""
    explainer, preprocessed, *_ = stratum
    encoder = explainer.gnn.get_submodule(f"branches.{branch_index}.encoder")
    graph_size, chunks = explainer.model.study.training.graph_size, []
    for rows in split_into_chunks(preprocessed.subjects.labelled_mask, graph_size):
        scans = preprocessed.build_inputs(rows).scans[branch_index]
        adjacency = encoder.compute_adjacency(scans)  # type: ignore[operator]
        adjacency = adjacency * adjacency.shape[-1] / 2
        if bases := list(preprocessed.global_statistics.components.values()):
            # Map components back to regions, through [region, component] squared loadings.
            loadings = normalize(preprocessed.to_tensor(bases[branch_index] ** 2), p=1)
            adjacency = loadings @ adjacency @ loadings.T
        chunks.append(sum_edge_directions(adjacency))
    return torch.cat(chunks)


def _add_modality_effects(
    sums: ExplanationSums, stratum: Stratum, attribution: Attribution
) -> None:
    labels = stratum.preprocessed.subjects.labels
    sums.subject_counts[:] += stratum.membership @ np.stack([1 - labels, labels], 1)
    modality_effects = attribution.modality_effects | {LOCAL_EFFECT_NAME: stratum.local_effects}
    # The GNN embeds an absent modality as a constant, which is not that subject's data.
    observed_masks = _build_modality_masks(stratum.preprocessed.subjects)
    for modality, effects in modality_effects.items():
        magnitudes = np.abs(effects) * observed_masks.get(modality, True)
        sums.modality_effects[modality][:] += stratum.membership @ magnitudes
    attention = {
        name: attribution.scores.attention[:, index] * observed_masks.get(name, True)
        for index, name in enumerate(sums.attention)
    }
    attention_totals = np.maximum(sum(attention.values()), np.finfo(np.float32).tiny)
    for name, total in sums.attention.items():
        total += stratum.membership @ (attention[name] / attention_totals)


def _build_modality_masks(subjects: Subjects) -> dict[str, Mask]:
    """Return who has each modality that a subject can lack."""
    masks = {"demographics": subjects.scale_covariates(DEMOGRAPHICS).isfinite().any(1).numpy()}
    if "anatomy" in subjects.blocks:
        masks["anatomy"] = subjects.blocks["anatomy"].isfinite().any(1).numpy() | subjects.t1_mask
    return masks


def _add_site_effects(sums: ExplanationSums, stratum: Stratum) -> None:
    """Add the between-batch and within-batch sums of squares, before and after harmonisation."""
    model, subjects = stratum.explainer.model, stratum.preprocessed.subjects
    empty_mask = np.zeros(len(subjects), dtype=bool)
    standardiser = Harmoniser(
        model.study, model.global_statistics, subjects, empty_mask, empty_mask
    )
    before, after = standardiser(subjects), stratum.preprocessed.harmonised_blocks
    for name, totals in sums.site_effects.items():
        observed_mask = before[name].any(1)  # A subject who lacks the block has only zeros.
        for total, blocks in zip(totals, (before, after), strict=True):
            if len(values := blocks[name][observed_mask].clamp(-MAX_Z_SCORE, MAX_Z_SCORE)):
                count, mean = len(values), values.mean(0)
                squares = count * mean.square().mean(), (values - mean).square().mean(1).sum()
                total += [*map(float, squares), 1, count]


def _add_ablation_pairs(
    sums: ExplanationSums, table: pd.DataFrame, logits: FloatArray, family_effects: list[FloatArray]
) -> None:
    """Add within-site concordant pairs, for the full logits and without each anatomy family."""
    labels = get_result_column(table, "label")
    for rows in table.groupby(Column.SITE).indices.values():
        for counts, effect in zip(sums.pair_counts, [0 * logits, *family_effects], strict=True):
            counts += count_concordant_pairs((logits - effect)[rows], labels[rows])

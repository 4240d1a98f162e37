"""Replace one subject's record, rerun the site's handlers, and measure each release's change."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import toy
from lgmf_client.dataset import LocalDataset
from lgmf_client.enforcement import request_handler
from lgmf_client.handlers import handle_query
from lgmf_client.handlers.context import QueryContext
from lgmf_core.cohort.reading import read_site
from lgmf_core.cohort.site_data import ExclusionReason
from lgmf_core.cohort.writing import write_site
from lgmf_core.models.components import whiten_windows
from lgmf_core.models.screened_features import ComponentFeatures
from lgmf_core.privacy.mechanisms import clip_row_norms
from lgmf_core.protocol import messages
from lgmf_core.protocol.envelope import ReplySchema
from lgmf_core.protocol.query_validation import validate_query, validate_stage_config
from lgmf_core.scoring.personalisation import PersonalisedModel
from lgmf_core.stats.histograms import Bins
from lgmf_core.stats.verdict import Verdict
from lgmf_server import strategy
from lgmf_server.analyses.evaluation import EvaluationResult
from lgmf_server.analyses.interpretation import from_weights
from lgmf_server.simulation import simulator
from lgmf_server.training import feature_screening

STUDIES = {
    "default": {"training__rounds": 2},
    "regions": {"model__components": 0, "model__direct_path": False, "training__rounds": 1},
    "fold column": {"evaluation__split": "cv", "model__name": "linear"},
    "tagcn": {"model__name": "tagcn", "training__rounds": 1},
}


@pytest.fixture(scope="module")
def sites():
    return toy.assign_fold_column(toy.make_cohort(subject_count=60))


@pytest.fixture(scope="module")
def site(sites):
    return min(sites.values(), key=len)


@pytest.fixture(scope="module")
def recorded_queries(sites, site):
    """Map each private study's name to the (stage_config, query) pairs that `site` receives."""
    requests = {}

    def record_query(query, context):
        if isinstance(query, messages.AggregateQuery) and context.dataset.site_names == [site.name]:
            requests.setdefault(name, []).append((context.stage_config, query))
        return handle_query(query, context)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(request_handler, "handle_query", record_query)
        # Make a small cohort screen the edges, and select some.
        patch.setattr(feature_screening, "MIN_DETECTABLE_Z", 0)
        patch.setattr(feature_screening, "NOISE_FDR", 2)
        patch.setattr(strategy.PrivateGnnStrategy, "z_inflation", 0)  # And train after the probe.
        # And test the stability of its findings.
        patch.setattr(EvaluationResult, "verdict", Verdict.WORKS)
        patch.setattr(from_weights, "COARSE_BIN_COUNT", None)
        for name, changes in STUDIES.items():  # noqa: B007
            simulator.simulate(
                toy.make_study(privacy__epsilon=8, analyses=["classification"], **changes),
                toy.make_loaders(sites),
            )
    return requests


def find_request(requests, query_type):
    return next((config, query) for config, query in requests if isinstance(query, query_type))


def replace_record(site, row, scale, diagnosis):
    rng, table = np.random.default_rng(row), site.participants.copy()
    subject = table.index[row]
    table.loc[subject, ["diagnosis", "age", "sex", "education"]] = [diagnosis, 110, np.nan, 0]
    table.loc[subject, ["fold", "mean_fd", "scanner"]] = [str((row + 1) % 3), 0.0, f"new {row}"]
    series = {atlas: list(scans) for atlas, scans in site.series.items()}
    for scans in series.values():
        # Every region follows one signal or its negative, which maximises the correlations.
        signs = rng.choice([-1, 1], scans[row].shape[1])
        scan = rng.normal(size=(40, 1)) * signs + 0.01 * rng.normal(size=(40, len(signs)))
        scans[row] = (scale * scan).astype(np.float32)
    anatomy = site.anatomy.copy()
    anatomy.loc[subject] = scale
    return replace(site, participants=table, series=series, anatomy=anatomy)


def drop_first_subject(site):
    series = {atlas: scans[1:] for atlas, scans in site.series.items()}
    return replace(
        site, participants=site.participants[1:], anatomy=site.anatomy[1:], series=series
    )


def compute_replies(site, requests):
    dataset, contexts, replies = LocalDataset({site.name: lambda: site}), {}, []
    for stage_config, query in requests:
        if id(stage_config) not in contexts:
            contexts[id(stage_config)] = QueryContext(stage_config, dataset, np.inf)
        reply = handle_query(query, contexts[id(stage_config)])
        replies.append(ReplySchema.flatten_reply(reply)[1])
    return replies


def compute_distances(before, after):
    return [np.linalg.norm(new - old) for old, new in zip(before, after, strict=True)]


def measure_relative_changes(site, requests, rows):
    """Return each query's largest change from replacing one record, divided by its sensitivity."""
    before, max_changes = compute_replies(site, requests), np.zeros(len(requests))
    for row in rows:
        flipped = {"patient": "control", "control": "patient"}[
            site.participants.diagnosis.iloc[row]
        ]
        diagnosis = np.nan if row % 4 == 3 else flipped
        neighbour = replace_record(site, row, [1e12, 1e-9][row % 2], diagnosis)
        changes = compute_distances(before, compute_replies(neighbour, requests))
        max_changes = np.maximum(max_changes, changes)
    return max_changes / [query.sensitivity for _, query in requests]


def randomise_arrays(record, rng):
    """Return `record` with random values, of any magnitude, in its arrays."""
    fields, arrays = record.split_arrays()
    for name, array in arrays.items():
        if array.dtype.kind == "f" and rng.random() < 0.6:
            values = rng.normal(size=array.shape) * 10.0 ** rng.choice([-8, -1, 0, 3, 8])
            values = np.sort(values) if name.endswith("centres") else values
            bound = 1 if "components" in name else np.inf
            values = np.abs(values).clip(0.002, 0.998) if name == "batch_prevalences" else values
            arrays[name] = values.clip(-bound, bound).astype(array.dtype)
        elif array.dtype == bool:
            arrays[name] = rng.random(array.shape) < rng.random()
    return record.from_parts(fields, arrays)


@pytest.mark.parametrize("name", STUDIES)
def test_replacing_a_record_changes_each_release_by_at_most_its_sensitivity(
    site, recorded_queries, name
):
    changes = measure_relative_changes(site, recorded_queries[name], range(len(site)))
    assert changes.max() <= 1 + 1e-5
    assert np.median(changes) > 0.3  # The changes approach the bound, so the test is not vacuous.


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(4))
def test_sensitivity_bounds_hold_for_arbitrary_query_values(site, recorded_queries, seed):
    rng, original = (
        np.random.default_rng(seed),
        recorded_queries["default"] + recorded_queries["tagcn"],
    )
    configs = {id(config): randomise_arrays(config, rng) for config, _ in original}
    requests = [(configs[id(config)], randomise_arrays(query, rng)) for config, query in original]
    for stage_config, query in requests:
        validate_stage_config(stage_config)
        validate_query(query, stage_config)
    assert measure_relative_changes(site, requests, range(seed, len(site), 3)).max() <= 1 + 1e-5


def list_scalar_slots(node):
    """Yield (container, key) for every number and null in a record's JSON, outside its settings."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, dict | list) and key not in ("plan", "study", "layout", "fold"):
            yield from list_scalar_slots(value)
        elif value is None or isinstance(value, int | float):
            yield node, key


ARRAY_MUTATIONS = [
    lambda array, rng: array * 0,
    lambda array, rng: array * 1e-30,
    lambda array, rng: np.full_like(array, 1e9),
    lambda array, rng: rng.choice([-1e9, 1e9], array.shape).astype(array.dtype),
    lambda array, rng: (rng.random(array.shape) < 0.15).astype(array.dtype),
    lambda array, rng: np.exp(-rng.uniform(0, 100, array.shape)).astype(array.dtype),
    lambda array, rng: array.astype(np.float64),
    lambda array, rng: array.astype(np.float32),
    lambda array, rng: array[:0] if array.ndim else array[None],
    lambda array, rng: array[:1] if array.ndim else array[None],
    lambda array, rng: array * np.nan,
]
SCALARS = [0, 1, -1, 2, 3, 5, 2**63, 1e-8, 1e-300, 1 - 1e-6, 1e300, -1e300, np.inf, np.nan, None]


def mutate_record(record, rng, mutation_count):
    """Replace some arrays and scalars of `record`. An invalid result raises ValueError."""
    text, arrays = record.split_arrays()
    fields = json.loads(text)
    slots = [*list_scalar_slots(fields), *((arrays, name) for name in arrays)]
    for index in rng.permutation(len(slots))[:mutation_count]:
        container, key = slots[index]
        if container is arrays:
            arrays[key] = rng.choice(ARRAY_MUTATIONS)(arrays[key], rng)
        else:
            container[key] = SCALARS[rng.integers(len(SCALARS))]
    return record.from_parts(json.dumps(fields), arrays)


@pytest.fixture(scope="module")
def neighbour_datasets(site):
    """The site, and two neighbours that each have one extreme record."""
    variants = [site, *(replace_record(site, row, 1e12, "patient") for row in range(2))]
    return [LocalDataset({site.name: lambda variant=variant: variant}) for variant in variants]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["default", "regions", "tagcn"])
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32))
def test_mutated_message_is_rejected_or_gives_a_finite_bounded_reply(
    recorded_queries, neighbour_datasets, name, seed
):
    """A handler that raised, or returned NaN, for some records only would reveal them."""
    rng = np.random.default_rng(seed)
    table_query = messages.ParticipantsQuery(
        ranges=dict.fromkeys(messages.DEMOGRAPHIC_COLUMNS, (0, 50))
    )
    requests = [*recorded_queries[name], (recorded_queries[name][0][0], table_query)]
    for original_config, original in {type(pair[1]): pair for pair in requests}.values():
        for _ in range(20):
            try:
                stage_config = mutate_record(original_config, rng, rng.integers(4))
                query = mutate_record(original, rng, rng.integers(1, 3))
                validate_stage_config(stage_config)
                validate_query(query, stage_config)
                break
            except ValueError:
                continue
        else:
            reject()
        contexts = [QueryContext(stage_config, dataset, np.inf) for dataset in neighbour_datasets]
        before, *others = (
            ReplySchema.flatten_reply(handle_query(query, context))[1] for context in contexts
        )
        for after in others:
            assert np.linalg.norm(after - before) <= query.sensitivity + 1e-5, query.kind


def test_no_private_handler_decomposes_a_subjects_matrix(site, recorded_queries, monkeypatch):
    """An iterative decomposition can fail to converge on one scan, given a chosen basis."""
    for requests in recorded_queries.values():
        dataset = LocalDataset({site.name: lambda: site})
        dataset.get_subjects(requests[0][0].plan)  # The coordinator has no input to this step.
        with monkeypatch.context() as patch:
            for name in ("eig", "eigh", "eigvalsh", "svd", "cholesky", "inv", "pinv", "solve"):
                for module in (torch.linalg, np.linalg):
                    patch.delattr(module, name)
            for stage_config, query in {type(pair[1]): pair for pair in requests}.values():
                reply = handle_query(query, QueryContext(stage_config, dataset, np.inf))
                assert np.isfinite(ReplySchema.flatten_reply(reply)[1]).all()


@pytest.mark.parametrize("node_count", [2, 32, 116])
@pytest.mark.parametrize("rank", [0, 1, 200])
def test_whitening_matches_the_eigendecomposition(node_count, rank):
    series = torch.randn(3, 200, rank) @ torch.randn(3, rank, node_count)
    eigenvalues, eigenvectors = torch.linalg.eigh(series.double().mT @ series.double())
    scales = (eigenvalues + 0.1 * eigenvalues.mean(1, keepdim=True) + 1e-6).rsqrt()
    expected = series.double() @ (eigenvectors * scales[:, None]) @ eigenvectors.mT
    actual = whiten_windows(series[:, None])
    torch.testing.assert_close(actual, expected.float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_subject_with_a_non_finite_norm_contributes_zero(value):
    rows = torch.tensor([[0.1, value, value], [0, 0.3, 0.4], [0, 3, 4]])
    expected = torch.tensor([[0, 0, 0], [0, 0.3, 0.4], [0, 0.6, 0.8]])
    torch.testing.assert_close(clip_row_norms(rows), expected)


def test_array_with_extra_axis_or_infinite_value_is_rejected(recorded_queries):
    for stage_config, query in recorded_queries["default"] + recorded_queries["tagcn"]:
        fields, arrays = query.split_arrays()
        for name, array in arrays.items():
            for invalid in [array[None].repeat(2, 0), *([array + np.inf] if array.size else [])]:
                with pytest.raises(ValueError, match=r"; expected|bins"):
                    validate_query(query.from_parts(fields, arrays | {name: invalid}), stage_config)


@pytest.mark.parametrize(("atlas", "pair"), [("atlas12", 66), ("aal", 0), ("", 0), (None, 10**6)])
def test_screened_feature_outside_the_atlas_is_rejected(recorded_queries, atlas, pair):
    stage_config, query = find_request(recorded_queries["default"], messages.DpLinearGradientQuery)
    *others, edge = query.component_features.screened_features
    assert edge.atlas
    screened_features = (*others, edge.model_copy(update={"atlas": atlas, "pair": pair}))
    features = query.component_features.model_copy(update={"screened_features": screened_features})
    with pytest.raises(ValueError, match=r"\.pair has"):
        validate_query(query.model_copy(update={"component_features": features}), stage_config)


def test_unsorted_bin_centres_are_rejected():
    with pytest.raises(ValueError, match="ascending order"):
        Bins(centres=np.array([0.0, 2.0, 1.0]))


def test_no_private_query_fits_the_personalised_model(site, recorded_queries, monkeypatch):
    monkeypatch.setattr(
        PersonalisedModel, "__init__", lambda *_: pytest.fail("a handler fitted PersonalisedModel")
    )
    assert len(compute_replies(site, recorded_queries["default"])) == len(
        recorded_queries["default"]
    )


def test_recorded_studies_cover_every_private_query_type(recorded_queries):
    covered = {type(query) for requests in recorded_queries.values() for _, query in requests}
    declared = {
        query_type
        for query_type in messages.QUERY_TYPES.values()
        if getattr(query_type, "sensitivity", None)
    }
    # test_table_sensitivity.py covers the tables.
    assert covered == declared - {messages.ParticipantsQuery, messages.MatchedPairsQuery}


def test_removing_a_listed_subject_changes_only_their_contribution(site, recorded_queries):
    requests = recorded_queries["default"]
    distances = compute_distances(
        compute_replies(site, requests), compute_replies(drop_first_subject(site), requests)
    )
    for distance, (_, query) in zip(distances, requests, strict=True):
        assert distance <= query.sensitivity / 2**0.5 + 1e-5


def test_repetition_time_affects_only_its_subjects_windows(site, recorded_queries, tmp_path):
    plan, windows = recorded_queries["tagcn"][0][0].plan, []
    for seconds in (0.8, 3.0):
        variant = toy.assign_columns(site, repetition_time=[seconds] + [0.8] * (len(site) - 1))
        write_site(replace(variant, repetition_time=None), tmp_path / str(seconds))
        dataset = LocalDataset({site.name: partial(read_site, tmp_path / str(seconds))})
        windows.extend(dataset.get_subjects(plan).windows.values())
    assert (windows[0] != windows[1]).flatten(1).any(1).nonzero().tolist() == [[0]]


def test_rounding_of_a_score_does_not_depend_on_other_records(site, recorded_queries):
    """The weights make each score pure rounding error, and the bins resolve such scores."""
    rng = np.random.default_rng(0)
    stage_config, original = find_request(
        recorded_queries["default"], messages.DpLinearValidationQuery
    )
    centre, weights = rng.uniform(0.5, 1, (2, len(original.component_features.centre))) * 1e8
    weights -= centre * (weights @ centre) / (centre @ centre)
    queries = [
        messages.DpLinearValidationQuery(
            component_features=ComponentFeatures(centre=centre),
            weight_history=np.stack([weights] * history_length),
            step_size=0,
            bins=Bins(centres=np.linspace(-20, 20, 4001)),
        )
        for history_length in (2, 3, 5, 17)
    ]
    requests = [(stage_config, query) for query in queries]
    before = compute_replies(site, requests)
    for _ in range(len(site) - 1):  # Exclude the subjects by diagnosis, one at a time.
        added = pd.DataFrame({"reason": ExclusionReason.BY_DIAGNOSIS}, site.participants.index[:1])
        exclusions = pd.concat([site.exclusions[["reason"]], added])
        site = replace(drop_first_subject(site), exclusions=exclusions)
        after = compute_replies(site, requests)
        assert max(compute_distances(before, after)) <= 1
        before = after

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit

import toy
from lgmf_client.trainer import Trainer
from lgmf_core.features.harmonisation import Harmoniser
from lgmf_core.features.preprocessing import CPU, PreprocessedSubjects
from lgmf_core.features.subjects import Subjects, extract_features
from lgmf_core.models import losses
from lgmf_core.models.lgmf_gnn import LOCAL_PARAMETERS
from lgmf_core.models.linear import BATCH_OFFSET_VARIANCE
from lgmf_core.privacy.secure_aggregation import fixed_point
from lgmf_core.protocol import envelope
from lgmf_core.scoring.global_model import GlobalScorer
from lgmf_core.study import Study
from lgmf_core.trained import TrainedModel
from lgmf_server.server_app import StudyCoordinator
from lgmf_server.simulation import simulator
from lgmf_server.strategy import GnnStrategy

SITES = toy.make_cohort(subject_count=150)


def extract_all_subjects(model, sites=SITES):
    parts = [
        extract_features(site, model.study, model.layout, name) for name, site in sites.items()
    ]
    return Subjects.from_parts(parts)


def test_federated_linear_model_equals_pooled_solution():
    settings = {"model__name": "linear", "evaluation__split": "none", "training__rounds": 60}
    outcome, pooled = (
        toy.run_simulation(SITES, **settings),
        toy.run_simulation(SITES, pooled=True, **settings),
    )
    model = outcome.model
    subjects, rows = extract_all_subjects(model), np.ones(150, dtype=bool)
    preprocessed = PreprocessedSubjects(
        subjects,
        Harmoniser(model.study, model.global_statistics, subjects, rows, rows),
        model.layout,
        CPU,
    )
    features, factors = preprocessed.build_design(None)
    design = torch.cat([features * factor[:, None] for factor in factors.T], 1)
    same_site = preprocessed.site_indices[:, None] == preprocessed.site_indices
    weighting = torch.linalg.inv(torch.eye(150) + BATCH_OFFSET_VARIANCE * same_site)
    targets = preprocessed.to_tensor(2 * (subjects.labels - model.threshold))
    penalty = outcome.histories[0].penalty * torch.eye(design.shape[1])
    exact = torch.linalg.solve(
        design.T @ weighting @ design + penalty, design.T @ weighting @ targets
    )
    assert np.allclose(model.linear_model.weights, exact, atol=1e-4)
    assert np.allclose(model.linear_model.weights, pooled.model.linear_model.weights, atol=1e-4)


def test_aggregated_gcn_gradient_equals_pooled_gradient():
    settings = {"model__name": "gcn", "model__dropout": 0, "training__strategy": "fedavg"}
    federated, pooled = (
        toy.run_simulation(SITES, pooled=pooled, training__local_steps=1, **settings)
        for pooled in (False, True)
    )
    assert np.allclose(
        federated.model.graph_model.weights, pooled.model.graph_model.weights, atol=1e-5
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"privacy__epsilon": 8},
        {"evaluation__split": "external", "evaluation__external_site": next(iter(SITES))},
    ],
)
def test_test_subjects_influence_no_weight(tmp_path, settings):
    original, changed = toy.run_simulation(SITES, tmp_path, **settings), {}
    test_index, random = toy.read_predictions(tmp_path).index, np.random.default_rng(0)
    for name, site in SITES.items():
        rows = np.array([(name, subject) in test_index for subject in site.participants.index])
        flipped = site.participants.diagnosis.map({"patient": "control", "control": "patient"})
        series = {
            atlas: [
                random.normal(size=scan.shape).astype("f4") if is_test else scan
                for scan, is_test in zip(scans, rows, strict=True)
            ]
            for atlas, scans in site.series.items()
        }
        relabelled = toy.assign_columns(
            site,
            diagnosis=flipped.where(rows, site.participants.diagnosis),
            age=site.participants.age + 20 * rows,
        )
        changed[name] = replace(
            relabelled, series=series, anatomy=site.anatomy.mul(1 + rows, axis=0)
        )
    other = toy.run_simulation(changed, **settings)
    first, second = (
        run.model.model_copy(update={"held_out_result": None}) for run in (original, other)
    )
    assert (
        toy.has_same_weights(first, second) and first.split_arrays()[0] == second.split_arrays()[0]
    )
    assert original.evaluation != other.evaluation


def test_external_site_labels_do_not_affect_its_scores(tmp_path):
    name, site = next(iter(SITES.items()))
    settings = {"evaluation__split": "external", "evaluation__external_site": name}
    toy.run_simulation(SITES, tmp_path / "a", **settings)
    toy.run_simulation(
        SITES | {name: toy.assign_columns(site, diagnosis="patient")}, tmp_path / "b", **settings
    )
    first, second = (toy.read_predictions(tmp_path / run).probability for run in "ab")
    assert len(first) == len(site) and first.equals(second)


def test_score_is_independent_of_other_scored_subjects():
    model = toy.run_simulation(SITES).model.model_copy(update={"ensemble_weight": 0.5})
    name = max(SITES, key=lambda name: len(SITES[name]))
    subjects = extract_all_subjects(model, {name: SITES[name]})
    rows = np.arange(len(subjects))
    scorer = GlobalScorer(model, subjects, rows >= 10, rows >= 10)

    def predict_probability(row_mask):
        return expit(
            scorer.score_subjects(scorer.preprocess_subjects(subjects.select_rows(row_mask))).logit
        )

    individual = np.concatenate([predict_probability(rows == row) for row in range(10)])
    assert (
        np.allclose(individual, predict_probability(rows < 10), atol=1e-6)
        and individual.std() > 0.01
    )


def test_same_seed_gives_identical_model_file(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        toy.run_simulation(SITES, seed=seed).model.save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert not toy.has_same_weights(
        TrainedModel.load(tmp_path / "a"), TrainedModel.load(tmp_path / "c")
    )


def test_masks_change_no_result():
    masked, plain = (
        toy.run_simulation(SITES, privacy__secure_aggregation=is_masked, library__enabled=False)
        for is_masked in (True, False)
    )
    assert masked.plan.is_masked and toy.has_same_weights(masked.model, plain.model)


@pytest.mark.parametrize("setting", ["library__enabled", "harmonisation__combat"])
def test_prototypes_and_combat_affect_training(setting):
    enabled, disabled = (toy.run_simulation(SITES, **{setting: value}) for value in (True, False))
    difference = enabled.model.graph_model.weights - disabled.model.graph_model.weights
    assert np.abs(difference).max() > 1e-5


@pytest.mark.parametrize(
    ("name", "function", "select_arguments"),
    [
        ("hsic", "compute_hsic_loss", lambda output: (output.specific, output.common.mean(0))),
        ("similarity", "compute_similarity_loss", lambda output: (output.common,)),
    ],
)
def test_weighted_loss_term_decreases_during_training(
    monkeypatch, name, function, select_arguments
):
    compute_objective, values = losses.compute_objective, []

    def record_term(nodes, output, *arguments, **options):
        values.append(float(getattr(losses, function)(*select_arguments(output)).detach()))
        return compute_objective(nodes, output, *arguments, **options)

    def get_final_value(weight):
        toy.run_simulation(SITES, pooled=True, training__rounds=10, **{f"losses__{name}": weight})
        return values[-1]

    monkeypatch.setattr(losses, "compute_objective", record_term)
    assert get_final_value(10) < 0.6 * get_final_value(0)


def test_aggregated_default_gradient_equals_pooled_gradient(monkeypatch):
    """The reference is one backward pass over every site's graph, on a single copy of the model."""
    train, aggregate_train, calls, gradients = Trainer.train, GnnStrategy.aggregate_train, [], {}

    def record_call(trainer, query, logit_offsets):
        calls.append((trainer, query, logit_offsets))
        return train(trainer, query, logit_offsets)

    def record_gradient(strategy, server_round, stage):
        gradients[server_round] = aggregate_train(strategy, server_round, stage)
        return gradients[server_round]

    monkeypatch.setattr(Trainer, "train", record_call)
    monkeypatch.setattr(GnnStrategy, "aggregate_train", record_gradient)
    study = Study().changed({"training.rounds": 3, "model.dropout": 0})
    simulator.simulate(study, toy.make_loaders(SITES))

    last_calls = [call for call in calls if call[1].round_index == 3]
    model, query = copy.deepcopy(last_calls[0][0].model), last_calls[0][1]
    model.set_weights(query.weights)
    assert len(last_calls) == len(SITES) and len(query.prototypes) and query.moments is not None
    total, subject_count = 0, 0
    for trainer, _, logit_offsets in last_calls:
        [batch] = trainer._batches
        nodes = model.embed_subjects(batch.inputs)
        output = model.classify_nodes(nodes, len(batch.rows), torch.tensor(query.prototypes))
        offsets = torch.tensor(logit_offsets[batch.rows], dtype=torch.float32)
        objective = losses.compute_objective(
            nodes,
            output,
            losses.Targets(batch.labels[0], offsets, batch.site_membership[0]),
            weights=study.loss_weights,
            stage=query.stage,
            site_adversary=model.site_adversary,
            global_moments=torch.tensor(query.moments, dtype=torch.float32),
        )
        total += len(batch.rows) * objective.total
        subject_count += len(batch.rows)
    expected = torch.autograd.grad(total / subject_count, list(model.parameters()))
    expected = torch.cat([gradient.flatten() for gradient in expected]).numpy()
    assert np.abs(expected).max() > 1e-2
    assert np.allclose(gradients[3], expected, atol=1e-5)


def test_cmd_loss_reduces_site_discrepancy():
    def get_final_cmd(weight):
        settings = {"harmonisation__combat": False, "training__rounds": 20, "losses__cmd": weight}
        return np.mean(
            [
                cmd
                for _, cmd in toy.run_simulation(SITES, **settings).histories[0].curves["CMD"][-5:]
            ]
        )

    assert get_final_cmd(None) < 0.8 * get_final_cmd(0)


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox"])
def test_local_strategies_train_the_published_gnn_at_their_default_rates(strategy):
    settings = {"model__components": 0, "model__direct_path": False, "training__rounds": 5}
    outcome = toy.run_simulation(
        SITES, analyses=["classification"], training__strategy=strategy, **settings
    )
    (_, first_loss), *_, (_, last_loss) = outcome.histories[0].curves["training loss"]
    assert last_loss < 0.6 * first_loss


def test_fedprox_keeps_sites_closer_to_global_weights():
    def train_one_round(**settings):
        return toy.run_simulation(SITES, training__rounds=1, **settings).model.graph_model.weights

    start = train_one_round(training__learning_rate=1e-12)
    fedavg = train_one_round(training__strategy="fedavg")
    fedprox = train_one_round(training__strategy="fedprox", training__proximal=1)
    assert 0 < np.linalg.norm(fedprox - start) < 0.7 * np.linalg.norm(fedavg - start)


def test_second_stage_freezes_roi_gnn(monkeypatch):
    recorded, train = {}, Trainer.train

    def record_weights(self, query, *arguments):
        recorded[query.round_index], recorded["local"] = (
            query.weights,
            self.model.get_parameter_mask(LOCAL_PARAMETERS),
        )
        return train(self, query, *arguments)

    monkeypatch.setattr(Trainer, "train", record_weights)
    toy.run_simulation(SITES, training__schedule="two_stage", training__rounds=4)
    local = recorded["local"]
    assert (
        not (recorded[1] != recorded[3])[~local].any() and (recorded[1] != recorded[3])[local].any()
    )
    assert (
        not (recorded[3] != recorded[4])[local].any() and (recorded[3] != recorded[4])[~local].any()
    )


@pytest.mark.parametrize("masked", [True, False])
def test_no_message_contains_an_identifier_or_a_subject_row(masked):
    study, sent = toy.make_study(privacy__secure_aggregation=masked, evaluation__split="cv"), []
    nodes = simulator.create_simulated_sites(study, toy.make_loaders(SITES))
    outcomes = []

    def record_replies(messages, send_request):
        replies = send_request(messages)
        sent.extend(envelope.get_message_part(reply, "response") for reply in replies)
        return replies

    with simulator.open_local_grid(nodes) as grid:
        StudyCoordinator(
            study, simulator.get_public_identities(nodes), on_outcome=outcomes.append
        ).run(toy.InterceptingGrid(grid, record_replies))
    subjects, traffic = extract_all_subjects(outcomes[0].model), b"".join(sent)
    assert not any(name.encode() in traffic for name in subjects.table.index)
    for block in subjects.blocks.values():
        for row in block[::10, :3].numpy():
            assert row.tobytes() not in traffic
            assert fixed_point.encode_values(row, fixed_point.NARROW).tobytes() not in traffic
    # No array has a row for each subject: every site's contribution has the same schema.
    responses = [
        envelope.Response.from_bytes(signed[envelope.SIGNATURE_BYTES :]) for signed in sent
    ]
    schemas = [
        response.contribution.reply_schema for response in responses if response.contribution
    ]
    assert len({len(site) for site in SITES.values()}) == 3
    assert len(schemas) > 100 and schemas[0::3] == schemas[1::3] == schemas[2::3]

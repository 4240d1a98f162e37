"""The example encoder of docs/contributing.md works wherever the built-in encoders do."""

import numpy as np
import pytest
import torch

import manual_coordinator
import toy
from custom_encoder import install_example_encoder
from lgmf_client.enforcement.policy import Policy
from lgmf_client.prediction import Predictor
from lgmf_core.models.encoders import encoder
from lgmf_core.models.inputs import Windowing
from lgmf_core.support.errors import LgmfError, RefusedError
from lgmf_server.simulation.interface import compare


@pytest.fixture(autouse=True)
def install_encoder(tmp_path, monkeypatch):
    encoder.list_built_in_encoders()
    monkeypatch.setattr(encoder, "_registry", dict(encoder._registry))
    monkeypatch.syspath_prepend(install_example_encoder(tmp_path))


@pytest.mark.parametrize("epsilon", ["off", 8])
@pytest.mark.parametrize("key", ["model__name", "model__encoder"])
def test_custom_encoder_trains_and_predicts(key, epsilon, tmp_path):
    sites = toy.make_cohort()
    outcome = toy.run_simulation(sites, privacy__epsilon=epsilon, **{key: "profile"})
    outcome.model.save(tmp_path / "model")
    cases = max(sites.values(), key=len)
    scores = (
        Predictor(tmp_path / "model", cases).predict(toy.make_cohort(seed=0)[cases.name]).table()
    )
    assert not outcome.failures and np.isfinite(scores.probability).all()
    assert scores.probability.std() > 0


def test_custom_encoder_is_comparable_with_built_in_models():
    study = toy.make_study(model__name="profile", training__rounds=20)
    rows = compare(study, toy.make_cohort(subject_count=150), models=["profile", "linear"])
    assert rows["model"].tolist() == ["profile", "profile", "ridge", "linear"]
    assert rows["within_sites"].min() > 0.8


def test_window_only_encoder_has_nonzero_connection_effects(tmp_path):
    class WindowEncoder(encoder.Encoder, name="timed"):
        windowing = Windowing(4, 20, 40.0)

        def __init__(self, mean_connectivity, settings):
            super().__init__(mean_connectivity, settings)
            self.layer = torch.nn.Linear(len(mean_connectivity), encoder.REGION_WIDTH)

        def forward(self, scans):
            return self.layer((scans.windows.mT @ scans.windows).mean(1) / 20).tanh()

    sites = toy.make_cohort()
    toy.run_simulation(sites, model__name="timed").model.save(tmp_path / "model")
    cases = max(sites.values(), key=len)
    predictions = Predictor(tmp_path / "model", cases).predict(toy.make_cohort(seed=0)[cases.name])
    assert all(patient.connections[0].effect != 0 for patient in predictions.patients)


def test_policy_must_list_custom_encoder():
    plan = manual_coordinator.build_proposal(model__encoder="profile")
    with pytest.raises(RefusedError, match="`encoders`"):
        Policy().check_plan(plan, manual_coordinator.SITE_NAME, spent_mu_squared=0)
    Policy(encoders=["profile"]).check_plan(plan, manual_coordinator.SITE_NAME, spent_mu_squared=0)


def test_unknown_encoder_error_suggests_nearest_name():
    with pytest.raises(LgmfError, match="Did you mean 'profile'"):
        toy.run_simulation(toy.make_cohort(), model__name="profil")


def test_encoder_with_cross_subject_terms_is_rejected():
    class CrossSubjectEncoder(encoder.Encoder, name="mixing"):
        def forward(self, scans):
            rows = scans.connectivity[..., : encoder.REGION_WIDTH]
            return rows - torch.mean(rows, 0)

    with pytest.raises(LgmfError, match="mixes subjects"):
        toy.run_simulation(toy.make_cohort(), model__name="mixing")

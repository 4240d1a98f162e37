import numpy as np
import pandas as pd
import pytest
import torch
from neuroCombat import neuroCombat

from lgmf_core.features import combat
from lgmf_core.privacy.secure_aggregation import fixed_point
from lgmf_core.protocol.envelope import ReplySchema


def make_sites(sizes, feature_count=40):
    rng = np.random.default_rng(0)
    units = np.logspace(-4, 7, feature_count)  # The range of radiomic features.
    sites = []
    for size in sizes:
        covariates = rng.normal(size=(size, 2)) + rng.normal()
        offset, scale = rng.normal(size=feature_count), rng.uniform(0.5, 2, feature_count)
        values = 5 + offset + scale * rng.normal(size=(size, feature_count)) + covariates[:, :1]
        sites.append((torch.tensor(values * units).float(), torch.tensor(covariates)))
    return sites


def run_federated_combat(sites):
    """Harmonise each site from only its own rows and the fixed-point aggregate."""
    total = 0
    for values, covariates in sites:
        sums = combat.compute_combat_sums(values, covariates, [torch.arange(len(values))])
        schema, vector = ReplySchema.flatten_reply(sums)
        total = total + fixed_point.encode_values(vector, fixed_point.WIDE)
    aggregate = schema.unflatten_reply(
        combat.CombatSums, fixed_point.decode_words(total, fixed_point.WIDE)
    )
    parameters, harmonised = combat.fit_pooled_regression(aggregate), []
    for values, covariates in sites:
        z_scores, slopes = combat.standardise_features(values, parameters)
        explained = (covariates - torch.tensor(parameters.covariate_mean)).float() @ slopes
        residuals = z_scores - explained
        effect = combat.estimate_batch_effect(residuals)
        z_scores = ((residuals - effect.offset) / effect.scale + explained).nan_to_num()
        harmonised.append(z_scores.double().numpy() * parameters.scale + parameters.mean)
    return harmonised


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_federated_combat_equals_neurocombat_on_pooled_data():
    sizes = [5, 12, 40, 23]
    sites = make_sites(sizes)
    values, covariates = (torch.cat(parts).double().numpy() for parts in zip(*sites, strict=True))
    design = pd.DataFrame(covariates, columns=["a", "b"]).assign(site=np.repeat(range(4), sizes))
    expected = neuroCombat(values.T, design, "site", continuous_cols=["a", "b"])["data"].T
    actual = np.concatenate(run_federated_combat(sites))
    assert (np.abs(actual - expected) / values.std(0)).max() < 1e-4


def test_constant_features_and_single_subject_batch_are_unchanged():
    sites = make_sites([1, 12, 20])
    for values, _ in sites:
        values[:, 3], values[:, 4] = 7.3, 0
    harmonised = run_federated_combat(sites)
    assert np.isfinite(np.concatenate(harmonised)).all()
    assert np.allclose(np.concatenate(harmonised)[:, 3:5], [7.3, 0])
    assert np.allclose(harmonised[0], sites[0][0], rtol=1e-4)


def test_subject_with_missing_block_does_not_affect_others():
    sites = make_sites([10, 12])
    values, covariates = sites[0]
    missing = torch.full_like(values[:1], torch.nan)
    padded = [(torch.cat([values, missing]), torch.cat([covariates, covariates[:1] + 9])), sites[1]]
    assert np.allclose(
        run_federated_combat(padded)[0][:-1], run_federated_combat(sites)[0], rtol=1e-5
    )


def fit_with_partial_sums(sites):
    """Fit the pooled regression from both aggregates, with one batch for each site."""
    values, covariates = map(torch.cat, zip(*sites, strict=True))
    batches = list(torch.arange(len(values)).split([len(site) for site, _ in sites]))
    sums = combat.compute_combat_sums(values, covariates, batches)
    partial = combat.find_partial_features(sums)
    partial_sums = combat.compute_partial_sums(values, covariates, batches, partial)
    return combat.fit_pooled_regression(sums, partial_sums)


def test_partly_missing_feature_equals_least_squares_on_its_observed_subjects(monkeypatch):
    monkeypatch.setattr(combat, "CHUNK_ENTRIES", 200)
    sizes = [30, 50, 40]
    sites, rng = make_sites(sizes, feature_count=5), np.random.default_rng(1)
    for values, covariates in sites:
        values[rng.random(len(values)) < 0.68, 0] = torch.nan
        values[covariates[:, 0] < covariates[:, 0].median(), 1] = torch.nan
        values[0] = torch.nan
    sites[1][0][:, 2] = torch.nan
    sites[2][0][5, 3] = torch.nan

    parameters = fit_with_partial_sums(sites)

    values, covariates = (torch.cat(parts).double().numpy() for parts in zip(*sites, strict=True))
    deviations = covariates - parameters.covariate_mean
    design = np.hstack([deviations, np.repeat(np.eye(3), sizes, 0)])
    for column, feature in enumerate(values.T):
        x, y = design[~np.isnan(feature)], feature[~np.isnan(feature)]
        coefficients = np.linalg.lstsq(x, y)[0]
        assert parameters.slopes[:, column] == pytest.approx(coefficients[:2], rel=1e-5)
        assert parameters.scale[column] == pytest.approx(np.std(y - x @ coefficients), rel=1e-5)
        assert parameters.mean[column] == pytest.approx(np.mean(x[:, 2:] @ coefficients[2:]))


def test_rare_feature_and_covariate_that_is_constant_where_observed_get_no_slope():
    [(values, covariates)] = make_sites([40], feature_count=3)
    covariates[:20, 1] = 0.3
    values[4:, 0], values[20:, 1] = torch.nan, torch.nan
    parameters = fit_with_partial_sums([(values, covariates)])
    assert not parameters.slopes[:, 0].any()
    assert parameters.scale[0] == pytest.approx(values[:4, 0].std(correction=0).item(), rel=1e-5)
    assert abs(parameters.slopes[1, 1]) < 1e-6 * abs(parameters.slopes[0, 1])


def test_batch_effect_of_single_feature_is_not_shrunk():
    residuals = 4 + 2 * torch.randn(30, 1)
    effect = combat.estimate_batch_effect(residuals)
    assert effect.offset.item() == pytest.approx(residuals.mean().item())
    assert effect.scale.item() == pytest.approx(residuals.std().item())

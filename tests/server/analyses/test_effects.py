"""Group differences from aggregates, compared with pooled least squares in statsmodels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.meta_analysis import combine_effects
from statsmodels.stats.multitest import multipletests

import toy
from lgmf_client.enforcement.policy import Policy
from lgmf_core.protocol import messages
from lgmf_core.regions.atlas import YEO_NETWORK_ALIASES
from lgmf_server.analyses import effects as effects_module
from lgmf_server.simulation import simulator

REGIONS = {
    "atlas12": [
        {"name": f"r{index}", "network": list(YEO_NETWORK_ALIASES)[index % 3]}
        for index in range(12)
    ]
}
EDGE_ROWS, EDGE_COLUMNS = np.triu_indices(12, 1)
FORMULA = "y ~ patient + age + sex + mean_fd + C(batch)"


def compute_tables(sites, **changes):
    return toy.run_simulation(sites, analyses=["effects"], regions=REGIONS, **changes).tables


def add_irregularities(site, seed):
    """Add scanners, missing values of each kind, confounding, and anatomy on extreme scales."""
    rng, participants, anatomy = np.random.default_rng(seed), site.participants.copy(), site.anatomy
    participants["age"] += 6 * (participants["diagnosis"] == "patient")
    participants["scanner"] = rng.choice(["a", "b"], len(site))
    for column in ("age", "sex", "mean_fd", "diagnosis"):
        participants.loc[rng.random(len(site)) < 0.05, column] = np.nan
    participants["diagnosis_as_written"] = participants["diagnosis"]
    anatomy = anatomy * 10.0 ** np.linspace(-12, 12, anatomy.shape[1])
    anatomy = anatomy.mask(rng.random(anatomy.shape) < 0.1).astype(np.float32)
    anatomy.iloc[:, 0] = 7.0
    scans = [scan * (rng.random(12) > 0.03) for scan in site.series["atlas12"]]
    return replace(site, participants=participants, anatomy=anatomy, series={"atlas12": scans})


def pool_sites(sites):
    """Return all subjects' covariates, and their features under the names in effects.csv."""
    participants = pd.concat(site.participants.assign(site=name) for name, site in sites.items())
    participants["batch"] = participants["site"] + participants["scanner"].fillna("")
    participants["patient"] = participants["diagnosis"].map({"patient": 1.0, "control": 0.0})
    scans = [scan for site in sites.values() for scan in site.series["atlas12"]]
    with np.errstate(invalid="ignore"):
        edges = [np.arctanh(np.corrcoef(scan.T)[EDGE_ROWS, EDGE_COLUMNS]) for scan in scans]
    names = [f"r{first} - r{second}" for first, second in zip(EDGE_ROWS, EDGE_COLUMNS, strict=True)]
    anatomy = pd.concat(site.anatomy for site in sites.values()).astype(float)
    return participants, pd.DataFrame(edges, participants.index, names).join(anatomy)


def fit_ols(participants, values, formula=FORMULA):
    return smf.ols(formula, participants.assign(y=values / values.std())).fit()


@pytest.fixture(scope="module")
def sites():
    cohort = toy.make_cohort(site_count=4, subject_count=320, effect_size=2)
    return {
        name: add_irregularities(site, index) for index, (name, site) in enumerate(cohort.items())
    }


@pytest.fixture(scope="module")
def tables(sites):
    return compute_tables(sites)


def test_feature_effects_match_pooled_ols(sites, tables):
    (participants, features), effects = pool_sites(sites), tables["effects"].set_index("feature")
    assert effects["source"].value_counts().to_dict() == {"atlas12": 66, "anatomy": 8}
    constant_feature = next(iter(sites.values())).anatomy.columns[0]
    assert effects.loc[constant_feature, ["d", "t", "p", "q"]].isna().all()
    for name, row in effects.drop(constant_feature).iterrows():
        fit = fit_ols(participants, features[name])
        assert row["t"] == pytest.approx(fit.tvalues["patient"], abs=0.005)
        assert row["p"] == pytest.approx(fit.pvalues["patient"], abs=0.005)
        assert row["d"] == pytest.approx(fit.params["patient"] / fit.scale**0.5, abs=0.001)
        standardised_difference = row["difference"] / features[name].std()
        assert standardised_difference == pytest.approx(fit.params["patient"], abs=0.001)
    tested_effects = effects.dropna(subset="p")
    assert np.allclose(tested_effects["q"], multipletests(tested_effects["p"], method="fdr_bh")[1])


def test_network_effects_match_ols_on_mean_connectivity(sites, tables):
    participants, features = pool_sites(sites)
    assert len(tables["networks"]) == 6
    for row in tables["networks"].itertuples():
        network_indices = {
            list(YEO_NETWORK_ALIASES).index(row.first),
            list(YEO_NETWORK_ALIASES).index(row.second),
        }
        edge_mask = [
            {first % 3, second % 3} == network_indices
            for first, second in zip(EDGE_ROWS, EDGE_COLUMNS, strict=True)
        ]
        fit = fit_ols(participants, features.iloc[:, :66].loc[:, edge_mask].mean(axis=1))
        assert row.t == pytest.approx(fit.tvalues["patient"], abs=0.005)


def test_site_effects_and_heterogeneity_match_per_site_ols(sites, tables):
    (participants, features), effects = pool_sites(sites), tables["effects"].set_index("feature")
    assert list(tables["effects_by_site"]["source"].unique()) == ["atlas12", "anatomy"]
    for name, rows in tables["effects_by_site"].groupby("feature"):
        effect_sizes, variances = [], []
        for site in rows["site"]:
            fit = fit_ols(participants[participants["site"] == site], features[name])
            effect_sizes.append(
                fit.params["patient"] / fit.scale**0.5 * (1 - 3 / (4 * fit.df_resid - 1))
            )
            variances.append(
                fit.bse["patient"] ** 2 / fit.scale + effect_sizes[-1] ** 2 / 2 / fit.df_resid
            )
        assert np.allclose(rows["d"], effect_sizes, atol=0.002)
        expected, row = (
            combine_effects(np.array(effect_sizes), np.array(variances)),
            effects.loc[name],
        )
        assert row["sites"] == len(rows) >= 3
        assert row["i_squared"] == pytest.approx(max(expected.i2, 0), abs=0.005)
        assert row["p_heterogeneity"] == pytest.approx(
            expected.test_homogeneity().pvalue, abs=0.005
        )


def test_site_without_motion_values_is_included():
    first_site, *other_sites = (cohort := toy.make_cohort(subject_count=150))
    cohort[first_site] = toy.assign_columns(cohort[first_site], mean_fd=np.nan)
    participants, features = pool_sites(cohort)
    row = compute_tables(cohort)["effects"].iloc[0]
    fit = fit_ols(participants.fillna({"mean_fd": 0}), features[row["feature"]])
    assert fit.nobs == 150 and row["t"] == pytest.approx(fit.tvalues["patient"], abs=0.005)
    cohort |= {name: toy.assign_columns(cohort[name], mean_fd=np.nan) for name in other_sites}
    outcome = toy.run_simulation(cohort, analyses=["effects"])
    assert outcome.results["effects"].covariates == ("age", "sex")


def test_tables_are_invariant_to_pooling_and_query_size(sites, tables, monkeypatch):
    monkeypatch.setattr(effects_module, "MAX_FEATURES_PER_QUERY", 5)
    for name, table in compute_tables(sites, pooled=True).items():
        pd.testing.assert_frame_equal(table, tables[name], rtol=1e-4, atol=1e-6)


def test_site_effects_require_share_site_results_policy(sites, tables, monkeypatch):
    restrictive_policy = Policy(
        **simulator.PERMISSIVE_POLICY.model_dump() | {"share_site_results": False}
    )
    monkeypatch.setattr(simulator, "PERMISSIVE_POLICY", restrictive_policy)
    actual_tables = compute_tables(sites)
    assert actual_tables["effects_by_site"].empty
    pd.testing.assert_frame_equal(actual_tables["effects"], tables["effects"])


def test_group_below_minimum_size_is_suppressed():
    cohort = toy.make_cohort()
    for name, site in cohort.items():
        cohort[name] = toy.assign_columns(
            site, diagnosis=["patient"] + ["control"] * (len(site) - 1)
        )
    actual_tables = compute_tables(cohort)
    assert actual_tables["effects"]["d"].isna().all() and actual_tables["effects_by_site"].empty


def test_private_study_queries_only_network_effects(sites):
    outcome = toy.run_simulation(
        sites, analyses=["participants", "effects"], regions=REGIONS, privacy__epsilon=8
    )
    assert list(outcome.tables) == ["participants", "networks"] and not outcome.failures
    assert 0.9 < outcome.mu_squared / outcome.plan.budget <= 1 and outcome.metrics()["epsilon"] == 8
    assert (
        messages.GroupRegressionQuery.sensitivity
        is messages.AnatomyVarianceQuery.sensitivity
        is None
    )

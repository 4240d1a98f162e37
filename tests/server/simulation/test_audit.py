import toy
from lgmf_client.enforcement import request_handler
from lgmf_core.cohort.writing import write_site
from lgmf_server.cli import main
from lgmf_server.simulation.membership_inference import (
    ALL_AGGREGATES,
    MODEL_RELEASE,
    run_membership_inference,
)

SITES = toy.make_cohort(subject_count=240, region_count=30, effect_size=1)


def run_attacks(target_count=20, **changes):
    return run_membership_inference(
        toy.make_study(**changes),
        toy.make_loaders(SITES),
        2,
        lambda *_: None,
        target_count=target_count,
    )


def test_without_dp_only_prototypes_resist_membership_inference():
    results = run_attacks()
    assert 0.5 < results["SumLibrary"].auroc < results["SumLibrary"].auroc_bound < 0.62
    for name in ("SumViews", ALL_AGGREGATES, MODEL_RELEASE):
        assert results[name].auroc > 0.8 and results[name].auroc_bound is None


def test_private_attack_auroc_is_between_chance_and_its_bound():
    results = run_attacks(privacy__epsilon=8)
    kinds = {"SumMeans", "SumViews", "SumClippedErrors"}
    assert kinds | {"SumClippedGradients", ALL_AGGREGATES, MODEL_RELEASE} <= results.keys()
    assert all(result.auroc < result.auroc_bound < 0.89 for result in results.values())
    assert all(results[name].auroc > 0.5 for name in kinds) and results[ALL_AGGREGATES].auroc > 0.6


def test_attack_exceeds_bound_if_sites_omit_noise(monkeypatch):
    monkeypatch.setattr(
        request_handler, "add_gaussian_noise", lambda values, noise_std, key: values
    )
    results = run_attacks(5, privacy__epsilon=8, model__name="linear")
    assert all(
        results[name].auroc > results[name].auroc_bound for name in ("SumMeans", "SumClippedErrors")
    )


def test_audit_command_prints_private_model_and_control(tmp_path, capsys):
    for name, site in toy.assign_fold_column(SITES).items():
        write_site(site, tmp_path / name)
    options = ["--epsilon", "2", "--repeats", "2", "--model", "linear"]
    assert main(["audit", "--data", str(tmp_path), *options]) == 0
    private, control = (
        line.split() for line in capsys.readouterr().out.splitlines() if "Model" in line
    )
    assert float(private[-3]) < float(private[-1]) < 0.7 and float(control[-3]) > 0.9

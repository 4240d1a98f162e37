"""The report and the other result files."""

import json
import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import toy
from lgmf_server.analyses.interpretation.findings import Pathway
from lgmf_server.report.drawing import encode_data_uri
from lgmf_server.report.files import write_results
from lgmf_server.report.methods import format_methods_text
from lgmf_server.report.page import render_report
from lgmf_server.training.brain_age import BrainAgeHistory
from server.report.browser import ParsedHtml, open_in_browser

UNSAFE_NAMES = ("<script>alert(1)</script>", "=1+1", "$\\broken{$ 北京")
REGIONS = {
    "atlas12": [
        {"name": f"=<b>{index}</b>", "position": (9 * index - 50, 3 * index, 0), "network": network}
        for index, network in enumerate(("visual", "default") * 6)
    ]
}
# The keys and columns that release 3c4a542 wrote for the two output directory fixtures.
RELEASED_SCHEMAS = Path(__file__).with_name("output_schemas.json")


def replace_classification(outcome, **changes):
    classification = replace(outcome.classification, **changes)
    return replace(outcome, results=outcome.results | {"classification": classification})


def add_pathways(outcome):
    """Add pathways, since feature screening finds none in these cohorts."""
    pathways = [
        Pathway("age", "reverses at 14.6 years", ("A", "B"), 7.0),
        Pathway("time", "", ("C",), -5),
    ]
    interpretation = replace(outcome.interpretation, pathways=pathways)
    return replace_classification(outcome, interpretation=interpretation)


def iter_key_paths(node, prefix=""):
    """Yield the path of every key in a JSON value. The items of a list share its path."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield prefix + key
            yield from iter_key_paths(child, f"{prefix}{key}.")
    elif isinstance(node, list):
        for child in node:
            yield from iter_key_paths(child, prefix)


def read_output_schema(output_directory):
    """Return the key paths of metrics.json, and the header of each CSV file."""
    metrics = json.loads((output_directory / "metrics.json").read_text())
    return {"metrics.json": sorted(set(iter_key_paths(metrics)))} | {
        path.relative_to(output_directory).as_posix(): ",".join(pd.read_csv(path))
        for path in sorted(output_directory.glob("*/*.csv"))
    }


@pytest.fixture(scope="module")
def sites():
    return dict(zip(UNSAFE_NAMES, toy.make_cohort(subject_count=240).values(), strict=True))


@pytest.fixture(scope="module")
def output_directory(sites, tmp_path_factory):
    outcome = toy.run_simulation(
        sites,
        name=UNSAFE_NAMES[0],
        regions=REGIONS,
        evaluation__severity="bdi",
        evaluation__breakdown={"sex": ["F", "nobody"]},
    )
    # Fill the optional fields, so that their keys are written too.
    history = replace(outcome.histories[0], brain_age=BrainAgeHistory(1, 9.0, 12.0, [9.0]))
    output_directory = tmp_path_factory.mktemp("report")
    write_results(
        add_pathways(replace_classification(outcome, histories=[history])), output_directory
    )
    return output_directory


@pytest.fixture(scope="module")
def private_output_directory(sites, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("private_report")
    write_results(toy.run_simulation(sites, regions=REGIONS, privacy__epsilon=8), output_directory)
    return output_directory


@pytest.fixture(scope="module")
def report(output_directory):
    return ParsedHtml((output_directory / "report.html").read_text(encoding="utf-8"))


def test_report_contains_every_section(output_directory, report):
    metrics = json.loads((output_directory / "metrics.json").read_text())
    low, high = metrics["auroc_interval"]
    assert "The model works" in report.text.split("AUROC ")[0]
    assert report.text.split("AUROC ")[1].startswith(f"{metrics['auroc_within_sites']:.3f} within")
    assert metrics["failed"] == {}
    assert f"AUROC {metrics['auroc']:.3f} (95% interval {low:.3f} to {high:.3f})" in report.text
    assert " – ".join(metrics["interpretation"]["connections"][0]["regions"]) in report.text  # noqa: RUF001
    for phrase in (
        "Synthetic data",
        "The two groups",
        "Negative predictive value",
        "net benefit",
        "Hedges' g with its 95% interval",
        "Yeo networks of atlas12",
        "Adjusted d",
        "Benjamini and Hochberg",
        "Discrimination and calibration",
        "Learning curves",
        "Results per site",
        "Site effects",
        "Differential connectivity",
        "from the side, from behind and from above",
        "Score against severity",
        "too few to show",
        "no formal guarantee",
        "torch",
        "split: holdout",
    ):
        assert phrase in report.text


def test_metrics_keys_and_csv_columns_match_release(output_directory, private_output_directory):
    expected = json.loads(RELEASED_SCHEMAS.read_text(encoding="utf-8"))
    for directory, mode in (output_directory, "non_private"), (private_output_directory, "private"):
        actual, released = read_output_schema(directory), expected[mode]
        assert set(released.pop("metrics.json")) <= set(actual.pop("metrics.json"))
        if mode == "private":  # This cohort is too small for the network effects.
            del released["figures/networks-atlas12.csv"]
        assert actual == released


def test_report_shows_display_names_instead_of_stored_keys(report):
    assert "Linear model alone" in report.text and "Validation loss, graph model" in report.text
    assert not re.search("direct path|graph path", report.text, re.IGNORECASE)


def test_simulated_private_report_claims_no_guarantee(private_output_directory):
    text = ParsedHtml((private_output_directory / "report.html").read_text(encoding="utf-8")).text
    assert "so there is no guarantee" in text
    assert "Differentially private" not in text


def test_private_report_says_that_a_network_without_rounds_was_not_trained(
    private_output_directory,
):
    metrics = json.loads((private_output_directory / "metrics.json").read_text())
    text = ParsedHtml((private_output_directory / "report.html").read_text(encoding="utf-8")).text
    assert metrics["models"][-1]["rounds"] == 0
    assert "The global model was a linear model." in text and "was not trained" in text


def test_report_is_self_contained_and_has_no_participant_ids(sites, output_directory, report):
    assert all(url.startswith("data:") for url in report.urls)
    output_text = report.text + (output_directory / "metrics.json").read_text()
    assert not any(
        participant_id in output_text
        for site in sites.values()
        for participant_id in site.participants.index
    )


def test_report_opens_without_errors_and_escapes_names(output_directory):
    document, console_messages = open_in_browser(output_directory / "report.html")
    assert console_messages == []
    assert all(name in document.text for name in UNSAFE_NAMES)
    assert not {"script", "b"} & set(document.tags)


def test_every_figure_is_written_as_svg_and_csv(output_directory, report):
    svg_paths = sorted(output_directory.glob("figures/*.svg"))
    assert len(svg_paths) == report.tags.count("img") >= 8
    for svg_path in svg_paths:
        assert encode_data_uri(svg_path.read_bytes()) in report.urls
        assert len(
            pd.read_csv(svg_path.with_suffix(".csv")).select_dtypes("number").dropna(how="all")
        )
    effects = pd.read_csv(output_directory / "tables" / "effects.csv")
    assert pd.read_csv(output_directory / "figures" / "effects-atlas12.csv")["adjusted"].equals(
        effects["d"][:66]
    )
    assert effects["feature"][0] == "'=<b>0</b> - =<b>1</b>"


def test_methods_text_reflects_study_settings(sites, output_directory):
    default_methods = (output_directory / "methods.txt").read_text(encoding="utf-8")
    custom_methods = format_methods_text(
        toy.run_simulation(
            sites, model__name="linear", harmonisation__combat=False, data__max_mean_fd=0.3
        )
    )
    assert all(
        phrase in default_methods and phrase not in custom_methods
        for phrase in ("ComBat", "LGMF-GNN")
    )
    assert "exceeded 0.3 mm" in custom_methods and f"torch {version('torch')}" in custom_methods
    paragraph, references = default_methods.split("\n\n")
    assert set(re.findall(r"\[\d+]", paragraph)) == set(re.findall(r"\[\d+]", references))


def test_summary_describes_top_pathways(sites):
    outcome = toy.run_simulation(sites, model__name="linear")
    summary, body = ParsedHtml(render_report(add_pathways(outcome))).text.split("Test results")
    assert "among A, B, acts through age (reverses at 14.6 years)" in summary
    assert "Others act through time" in summary and "through time C 5.0" in body


def test_summary_warns_of_unknown_head_motion(sites, report):
    sites_without_motion = {
        name: toy.assign_columns(site, mean_fd=float("nan")) for name, site in sites.items()
    }
    text = ParsedHtml(
        render_report(toy.run_simulation(sites_without_motion, model__name="linear"))
    ).text
    assert text.split("The two groups")[0].count("Head motion is unknown") == 2
    assert "adjusted for age, sex, head motion and scanner" in report.text


def test_browser_reports_content_security_policy_violation(output_directory, tmp_path):
    html = (output_directory / "report.html").read_text(encoding="utf-8")
    (tmp_path / "with_script.html").write_text(html + "<script>1</script>", encoding="utf-8")
    assert "Content Security Policy" in open_in_browser(tmp_path / "with_script.html")[1][0]


@pytest.mark.parametrize(
    ("changes", "expected_text", "unexpected_text"),
    [
        (
            {"privacy__epsilon": 8, "model__name": "gcn"},
            "Left out: the network's layers",
            "Rings mark",
        ),
        ({"privacy__epsilon": 8, "evaluation__split": "cv"}, "Left out: stability", "Stable"),
        ({"model__name": "linear", "evaluation__split": "none"}, "no test result", "AUROC 0"),
        ({"model__name": "gin"}, "Differential connectivity", "from the side"),
    ],
)
def test_report_omits_unavailable_results(sites, changes, expected_text, unexpected_text):
    text = ParsedHtml(render_report(toy.run_simulation(sites, **changes))).text
    assert expected_text in text
    assert unexpected_text not in text


def test_report_renders_when_all_findings_are_suppressed():
    sites = {name: replace(site, synthetic=False) for name, site in toy.make_cohort(1, 10).items()}
    outcome = toy.run_simulation(sites, training__rounds=1)
    assert "Left out: every finding" in ParsedHtml(render_report(outcome)).text
    text = ParsedHtml(render_report(replace_classification(outcome, interpretation=None))).text
    assert "What drives the score" not in text
    assert "Synthetic" not in text


def remove_diagnoses(site):
    return toy.assign_columns(site, diagnosis=None, diagnosis_as_written=None)


def remove_covariates(site):
    return toy.assign_columns(site, **dict.fromkeys(["age", "sex", "education", "mean_fd"], np.nan))


def rename_atlas(site):
    return replace(site, series={"../a b": site.series["atlas12"]}, regions={"../a b": ()})


@pytest.mark.parametrize("epsilon", ["off", 8])
@pytest.mark.parametrize(
    ("transform", "site_count"),
    [(remove_diagnoses, 1), (remove_diagnoses, 3), (remove_covariates, 3), (rename_atlas, 3)],
)
def test_degenerate_cohorts_produce_tables_and_report(transform, site_count, epsilon, tmp_path):
    cohort = toy.make_cohort(subject_count=45)
    cohort |= {name: transform(cohort[name]) for name in list(cohort)[:site_count]}
    outcome = toy.run_simulation(
        cohort, analyses=["participants", "effects"], privacy__epsilon=epsilon
    )
    text = ParsedHtml(write_results(outcome, tmp_path / "out")).text
    assert not outcome.failures and "The two groups" in text and "nan" not in text.split()
    assert {path.parent.name for path in tmp_path.rglob("*.*")} <= {"out", "tables", "figures"}

import math
import re

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import toy
from lgmf_client.dataset import LocalDataset
from lgmf_client.handlers.context import QueryContext
from lgmf_client.site_results import sanitise_html, save_study_results
from lgmf_core.protocol.plan import StageConfig
from lgmf_server.report.files import write_results
from server.report.browser import ParsedHtml, open_in_browser

STYLING_PATTERN = re.compile(r' (?:class|style)="[^"]+"')
ACTIVE_CONTENT = [
    "<script>document.title = 'ran'</script>",
    "<img src=other.png onerror=\"document.title = 'ran'\">",
    '<meta http-equiv="refresh" content="0; url=other.html"><base href="other/">',
    '<link rel="preconnect" href="other.css"><iframe src="other.html"></iframe>',
    '<a href="javascript:void(0)" ping="other">link</a><form action="other"><input></form>',
    "<svg><style><img src=other.png></style><script>document.title = 'ran'</script></svg>",
    "<style>@import 'other.css';</style><style/>@import 'other.css';</style>",
    '<p style="background: URL(other.png)"><p style="background: \\75rl(other.png)">',
    '<title><p class="</title><img src=other.png>"></title><![endif]><![x',
]


@pytest.fixture(scope="module")
def sites():
    return toy.make_cohort(subject_count=450, effect_size=1.5)


@pytest.mark.parametrize("epsilon", ["off", 8])
def test_site_saves_sanitised_report_and_local_result_page(sites, epsilon, tmp_path):
    outcome = toy.run_simulation(sites, privacy__epsilon=epsilon)
    report, site = write_results(outcome, tmp_path / "study"), max(sites.values(), key=len)
    stage_config = StageConfig(plan=outcome.plan, models=(outcome.model,))
    directory = tmp_path / "sites" / site.name
    context = QueryContext(
        stage_config, LocalDataset(toy.make_loaders({site.name: site})), math.inf
    )
    save_study_results(context, site.name, report, directory)

    original, sanitised = ParsedHtml(report), ParsedHtml((directory / "report.html").read_text())
    assert (sanitised.text, sanitised.urls) == (original.text, original.urls)
    assert set(original.tags) - set(sanitised.tags) == {"head", "body"}
    assert STYLING_PATTERN.findall(sanitise_html(report)) == STYLING_PATTERN.findall(report)
    page, rows = (
        ParsedHtml((directory / "site.html").read_text()).text,
        toy.read_predictions(tmp_path),
    )
    names = {"": "Personalised model", "_shared": "Global model", "_alone": "Local baseline"}
    for suffix, name in names.items():
        auroc = roc_auc_score(rows["diagnosis"] == "patient", rows[f"probability{suffix}"])
        displayed, low, _, high = page.split(name)[1].split()[:4]
        assert float(low) < float(displayed) <= float(high) and displayed == f"{auroc:.2f}"
    assert {file.stat().st_mode & 0o777 for file in directory.iterdir()} == {0o600}


def test_sanitised_report_runs_no_script_and_makes_no_request(tmp_path):
    rng = np.random.default_rng(0)
    mixed_reports = [
        "".join(fragment[: rng.integers(90)] for fragment in rng.permutation(ACTIVE_CONTENT))
        for _ in range(200)
    ]
    for report in [*ACTIVE_CONTENT, *mixed_reports]:
        page = ParsedHtml(sanitise_html(report))
        assert page.urls == ["data:,"] and page.tags.count("meta") == 3
        assert not {"script", "svg", "iframe", "base", "form"} & set(page.tags)
    assert not re.search(
        "<[^>]*other|<style>[^<]*other", sanitise_html("".join(ACTIVE_CONTENT[:-1]))
    )

    (tmp_path / "report.html").write_text(
        sanitise_html("<p>Findings</p>" + "".join(ACTIVE_CONTENT))
    )
    page, console = open_in_browser(tmp_path / "report.html")
    assert console == [] and page.urls == ["data:,"] and page.text.startswith("Findings")


def test_sanitiser_preserves_styles_images_and_internal_links():
    report = (
        '<style>p > a { content: "x"; }</style><p class="note" style="width: 35%">'
        '<a href="#figure-1">Figure</a><img src="data:image/png;base64,AAAA" alt="ROC"></p>'
    )
    assert sanitise_html(report).endswith(report)


def test_sanitiser_replaces_unpaired_surrogates():
    assert sanitise_html("<p>\ud800</p>").endswith("<p>?</p>")

"""Render report.html. The section of each analysis is the template with its name."""

import re
from pathlib import Path
from typing import Any

from lgmf_core.regions.naming import get_atlas_citations, resolve_regions
from lgmf_core.stats.verdict import DECISIVE_MARGIN, explain_verdict
from lgmf_core.study import Study
from lgmf_core.support.pages import render_page
from lgmf_server.analyses.effects import FALSE_DISCOVERY_RATE
from lgmf_server.analyses.evaluation import PREDICTOR_NAMES
from lgmf_server.analyses.interpretation import stability
from lgmf_server.outcome import Outcome
from lgmf_server.report.drawing import encode_data_uri
from lgmf_server.report.figures import RenderedFigure, render_figures
from lgmf_server.report.methods import COVARIATE_NAMES, build_methods_section, describe_test_split

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def render_report(outcome: Outcome, figures: dict[str, RenderedFigure] | None = None) -> str:
    """Return the report as self-contained HTML. `figures` are rendered if they are not given."""
    study = outcome.plan.study
    figures = render_figures(outcome) if figures is None else figures
    return render_page(
        TEMPLATE_DIRECTORY / "report.html",
        outcome=outcome,
        analysis_templates={name: _select_template(name) for name in outcome.results},
        study=study,
        tables=outcome.tables,
        evaluation=outcome.evaluation,
        verdict_statement=explain_verdict(
            outcome.evaluation.within_site_auroc_interval if outcome.evaluation else None
        ),
        decisive_margin=DECISIVE_MARGIN,
        interpretation=outcome.interpretation,
        effect_rows=_find_effect_rows(outcome),
        metrics=outcome.metrics(),
        images={name: encode_data_uri(figure.svg) for name, figure in figures.items()},
        methods=build_methods_section(outcome),
        split_description=describe_test_split(outcome),
        stability=stability,
        false_discovery_rate=FALSE_DISCOVERY_RATE,
        covariate_names=COVARIATE_NAMES,
        predictor_names=PREDICTOR_NAMES,
        study_sections=_split_study_sections(outcome.plan.reported_study),
        synthetic=outcome.validated_plan.is_synthetic,
        credit=get_atlas_citations(resolve_regions(outcome.plan.layout.atlases, study.regions)),
    )


def _select_template(analysis_name: str) -> str:
    file_name = f"{analysis_name}.html"
    return file_name if (TEMPLATE_DIRECTORY / file_name).exists() else "plain.html"


def _find_effect_rows(outcome: Outcome) -> list[dict[str, Any]]:
    """Return the row of effects.csv for each top-ranked connection."""
    effects, interpretation = outcome.tables.get("effects"), outcome.interpretation
    if effects is None or interpretation is None:
        return []
    rows = []
    for connection in interpretation.connections:
        first, second = (column + 1 for column in sorted(connection.columns))
        matches = effects[(effects["first"] == first) & (effects["second"] == second)]
        rows += matches[matches["source"] == connection.atlas].to_dict("records")
    return rows


def _split_study_sections(study: Study) -> list[str]:
    """Return the top-level sections of the study's YAML, except the long `regions` section."""
    sections = re.split(r"\n(?=\w)", study.to_yaml())
    return [section for section in sections if not section.startswith("regions:")]

"""Save a finished study's results at a site, and sanitise the coordinator's report."""

import re
from pathlib import Path

import nh3

from lgmf_client.handlers.context import QueryContext
from lgmf_client.handlers.held_out import PERSONALISED_COLUMNS, HeldOutEvaluator, get_result_column
from lgmf_client.site_page import LocalResult
from lgmf_core.cohort.training_fingerprints import FINGERPRINTS_NAME, TrainingFingerprints
from lgmf_core.features.region_order import RegionOrderError
from lgmf_core.features.subjects import Column
from lgmf_core.scoring.personalisation import PersonalisedScores
from lgmf_core.stats.bootstrap import encode_strata
from lgmf_core.support.storage import write_atomically
from lgmf_core.trained import compute_model_digest

# The content security policy comes first, so a later one could only narrow it. It also blocks
# any request that a style sheet makes.
HTML_HEAD = (
    '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n'
    '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
    "style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'\">\n"
    '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    '<link rel="icon" href="data:,">\n'
)
ALLOWED_TAGS = (
    "a b br caption code dd details div dl dt em figcaption figure footer h1 h2 h3 h4 h5 h6 hr i "
    "img li nav ol p pre section small span strong style sub summary sup table tbody td th thead "
    "title tr ul"
)
# CSS can reference a resource only through one of these constructs, or an escape that hides one.
SAFE_CSS_PATTERN = re.compile(r"(?is)(?!.*(?:(?:url|src|image|image-set)\(|@import|[\\<])).*")
# No value may contain "<", so STYLE_ELEMENT_PATTERN cannot match inside an attribute.
ATTRIBUTE_PATTERNS = {
    **dict.fromkeys(
        ("alt", "aria-hidden", "class", "colspan", "id", "rowspan"), re.compile(r"[^<]*")
    ),
    "href": re.compile(r"#[\w-]*"),
    "src": re.compile(r"data:image/[\w+]+;base64,[\w+/=]*"),
    "style": SAFE_CSS_PATTERN,
}
STYLE_ELEMENT_PATTERN = re.compile(r"(?s)<style[^>]*>(.*?)</style>")


def save_study_results(context: QueryContext, site: str, report: str, directory: Path) -> None:
    """Write the sanitised report, the final model and the site's local results, if present."""
    if report:
        write_atomically(directory / "report.html", sanitise_html(report).encode(), private=True)
    if models := context.stage_config.models:
        models[-1].save(directory / "model.safetensors")
        save_local_results(context, site, directory)


def save_local_results(context: QueryContext, site: str, directory: Path) -> None:
    """Write the site's scan fingerprints, predictions.csv, and site.html with their AUROC.

    Raises:
        RegionOrderError: If the site's regions are out of order. Only the fingerprints remain.
    """
    evaluator = context.get_state(HeldOutEvaluator)
    _save_fingerprints(context, site, directory / FINGERPRINTS_NAME)
    predictions_path, page_path = directory / "predictions.csv", directory / "site.html"
    evaluator.write_predictions(site, predictions_path)
    results, model = evaluator.personalised_results, evaluator.models[-1]
    rows = results[results[Column.SITE] == site]
    scores = PersonalisedScores(*(get_result_column(rows, name) for name in PERSONALISED_COLUMNS))
    strata = encode_strata(rows[Column.BATCH], get_result_column(rows, "model"))
    result = LocalResult.from_scores(site, scores, get_result_column(rows, "label"), strata)
    result.write_page(page_path, model, model.synthetic, None)
    try:
        evaluator.check_region_order(site)  # Last, or the response time would reveal a failure.
    except RegionOrderError:
        predictions_path.unlink()
        page_path.unlink()
        raise


def sanitise_html(report: str) -> str:
    """Reduce untrusted HTML to a page that runs no script and makes no request.

    Styles, embedded images and links within the page are preserved.
    """
    body = nh3.clean(
        report.encode(errors="replace").decode(),  # nh3 rejects unpaired surrogates.
        tags=set(ALLOWED_TAGS.split()),
        clean_content_tags={"script"},
        attributes={"*": set(ATTRIBUTE_PATTERNS)},
        attribute_filter=_filter_attribute,
        url_schemes={"data"},
        link_rel=None,
    )
    # nh3 does not inspect the contents of a style element.
    body = STYLE_ELEMENT_PATTERN.sub(
        lambda match: match[0] if SAFE_CSS_PATTERN.fullmatch(match[1]) else "", body
    )
    return HTML_HEAD + body.strip()


def _save_fingerprints(context: QueryContext, site: str, path: Path) -> None:
    """Write the fingerprints of the site's subjects who trained the final model."""
    evaluator = context.get_state(HeldOutEvaluator)
    table = evaluator.subjects.table[evaluator.splits[-1].training_mask]
    fingerprints = {
        participant_id: context.dataset.fingerprints[site][participant_id]
        for participant_id in table.index[table[Column.SITE] == site]
    }
    digest = compute_model_digest(evaluator.models[-1])
    TrainingFingerprints.from_fingerprints(site, digest, fingerprints).write(path)


def _filter_attribute(_tag: str, name: str, value: str) -> str | None:
    pattern = ATTRIBUTE_PATTERNS.get(name)
    return value if pattern and pattern.fullmatch(value) else None

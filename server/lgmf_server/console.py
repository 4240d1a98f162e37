"""Console output: the progress bar, tables and the summary of a finished study."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich import box, progress
from rich.console import Console
from rich.logging import RichHandler
from rich.table import Table

from lgmf_core.stats.verdict import explain_verdict
from lgmf_server.analyses.effects import FALSE_DISCOVERY_RATE, EffectsResult
from lgmf_server.analyses.evaluation import PREDICTOR_NAMES, EvaluationResult
from lgmf_server.outcome import Outcome
from lgmf_server.progress import Progress

SYNTHETIC_NOTICE = "These results are synthetic: they come from generated data, not from patients."


def create_console(*, stderr: bool = False) -> Console:
    """Create a console that interprets no markup, since site names are user input."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def show_progress_bar() -> Iterator[Callable[[Progress], None]]:
    """Show progress and warnings on standard error. The bar appears only on a terminal.

    Yields:
        The callback that updates the bar.
    """
    console = create_console(stderr=True)
    handler = RichHandler(console=console, show_time=False, show_path=False, show_level=False)
    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[remaining_time]}"),
        progress.TextColumn("{task.description}", markup=False),
    )
    loggers = [logging.getLogger(name) for name in ("lgmf_core", "lgmf_client", "lgmf_server")]
    is_disabled = not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=is_disabled) as bar:
        task = bar.add_task("starting", total=1, remaining_time="")
        for logger in loggers if console.is_terminal else ():
            logger.addHandler(handler)
        try:
            yield lambda update: bar.update(
                task,
                description=update.activity,
                completed=update.completed_fraction,
                remaining_time=format_remaining_time(update.remaining_seconds),
            )
        finally:
            for logger in loggers:
                logger.removeHandler(handler)


def format_remaining_time(seconds: float | None) -> str:
    """Round `seconds` to a phrase such as "about 2 min left". None gives an empty string."""
    if seconds is None:
        return ""
    if seconds < 55:
        return f"about {max(5 * round(seconds / 5), 5)} s left"
    minutes = round(seconds / 60)
    return f"about {minutes} min left" if minutes < 120 else f"about {minutes / 60:.0f} h left"


def build_table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    return table


def format_metric(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def format_with_interval(value: float | None, interval: tuple[float, float] | None) -> str:
    return format_metric(value) + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def print_outcome(outcome: Outcome) -> None:
    """Print a table of the sites, then a summary of the results."""
    console, evaluation = create_console(), outcome.evaluation
    site_results = evaluation.site_results if evaluation else {}
    rows = []
    for name, site in outcome.validated_plan.sites.items():
        row = [name, str(site.subject_count)]
        if result := site_results.get(name):
            row += [str(result.test_count), *map(format_metric, (result.auroc, result.accuracy))]
        rows.append(row)
    headings = ["Site", "Subjects", *(["Tested", "AUROC", "Accuracy"] if site_results else [])]
    console.print(build_table(headings, rows))
    for line in _summarise_outcome(outcome):
        console.print(line, soft_wrap=True)


def _summarise_outcome(outcome: Outcome) -> Iterator[str]:
    if outcome.classification:
        yield explain_verdict(
            outcome.evaluation.within_site_auroc_interval if outcome.evaluation else None
        )
    if outcome.evaluation:
        yield from _summarise_evaluation(outcome, outcome.evaluation)
    elif outcome.classification and "testing" not in outcome.failures:
        yield "The model was trained on all subjects, so there is no test result."
    for name, plural_noun in (("effects", "features"), ("networks", "network means")):
        if (table := outcome.tables.get(name)) is not None and (test_count := table["q"].count()):
            significant_count = (table["q"] <= FALSE_DISCOVERY_RATE).sum()
            yield (
                f"The groups differ in {significant_count:,} of {test_count:,} {plural_noun}, "
                f"at a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}."
            )
    required_counts = dict(outcome.evaluation.withheld) if outcome.evaluation else {}
    effects = outcome.results.get("effects")
    if isinstance(effects, EffectsResult) and effects.required_subject_count:
        required_counts["group differences"] = effects.required_subject_count
    if required_counts:
        items = "; ".join(f"{name} ({count:,})" for name, count in required_counts.items())
        yield f"Withheld as too noisy, with the subjects that each needs: {items}."
    yield outcome.privacy_statement
    if outcome.classification and outcome.plan.disabled_options:
        yield f"Left out: {'; '.join(outcome.plan.disabled_options)}."
    for step, cause in outcome.failures.items():
        yield f"Failed, and left out of the results: {step} ({cause})"
    if outcome.validated_plan.is_synthetic:
        yield SYNTHETIC_NOTICE


def _summarise_evaluation(outcome: Outcome, evaluation: EvaluationResult) -> Iterator[str]:
    overall, count_prefix = evaluation.overall, outcome.plan.privacy_mode.count_prefix
    within_site_auroc = format_with_interval(
        evaluation.within_site_auroc, evaluation.within_site_auroc_interval
    )
    yield f"AUROC within sites {within_site_auroc} on {count_prefix}{overall.tested} test subjects."
    yield (
        f"Over all sites: AUROC {format_with_interval(overall.auroc, overall.auroc_interval)}; "
        f"balanced accuracy {format_metric(overall.balanced_accuracy)}."
    )
    statements = outcome.scope_statement, outcome.motion_statement, evaluation.graph_gain_statement
    yield from filter(None, statements)
    if p_value := outcome.metrics().get("permutation_p"):
        yield f"Permutation test: p = {p_value:.3f}."
    if evaluation.standalone_aurocs:
        intervals = {"demographics": evaluation.demographics_interval}
        aurocs = ", ".join(
            f"{PREDICTOR_NAMES.get(key, key)} " + format_with_interval(auroc, intervals.get(key))
            for key, auroc in evaluation.standalone_aurocs.items()
        )
        yield f"AUROC of each predictor alone: {aurocs}."
    for name, group in evaluation.group_metrics.items():
        result = (
            format_with_interval(group.auroc, group.auroc_interval) if group else "too few to show"
        )
        yield f"{name}: AUROC {result}."

"""Figures of test performance, learning curves, site effects and severity."""

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from lgmf_core.stats.metrics import Z_95, Metrics
from lgmf_core.study import TaskSettings
from lgmf_server.analyses.interpretation.findings import ScoreBySeverity, SiteEffect
from lgmf_server.analyses.model_fitting import TrainingHistory
from lgmf_server.outcome import dump_by_alias
from lgmf_server.report.drawing import BLACK, BLUE, GREY, RED, Plot, create_panels


def plot_performance(metrics: Metrics, task: TaskSettings, digits: int) -> Plot | None:
    """Plot the ROC curve and, unless they are withheld, the calibration and decision curves."""
    if not metrics.roc_curve or metrics.auroc is None:
        return None
    titles = ["ROC curve", "Calibration", "Decision curve"] if metrics.decision_curve else [""]
    figure, panels = create_panels(titles, 3.2, 3.2)
    roc_axes = panels[0]
    for axes in panels[:2]:
        axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=0.8)
        axes.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    roc_axes.plot(*np.transpose(metrics.roc_curve), color=BLUE, clip_on=False)
    roc_axes.text(0.97, 0.05, f"AUROC over all sites {metrics.auroc:.{digits}f}", ha="right")
    roc_axes.set(xlabel="1 − specificity", ylabel="Sensitivity")
    if not metrics.decision_curve:
        rows = [("ROC", *point) for point in metrics.roc_curve]
        return Plot(figure, pd.DataFrame(rows, columns=["curve", "x", "y"]))
    calibration_axes, decision_axes = panels[1:]
    points = np.transpose(metrics.calibration_curve)
    calibration_axes.plot(*points, "o-", color=BLUE, markersize=4, linewidth=1, clip_on=False)
    calibration_axes.set(
        xlabel="Mean predicted probability", ylabel=f"Observed fraction “{task.positive_name}”"
    )
    thresholds, model_benefit, treat_all_benefit = np.reshape(metrics.decision_curve, (-1, 3)).T
    decision_axes.plot(thresholds, model_benefit, color=BLUE, label="Act on the score")
    decision_axes.plot(thresholds, treat_all_benefit, color=GREY, label="Act on everyone")
    decision_axes.axhline(0, color=BLACK, linestyle=":", linewidth=0.8, label="Act on nobody")
    y_limit = 1.5 * max(*model_benefit, *treat_all_benefit, 0.05)
    decision_axes.set(xlim=(0, 1), ylim=(-0.2 * y_limit, y_limit), box_aspect=1)
    decision_axes.set(xlabel="Threshold probability", ylabel="Net benefit")
    decision_axes.legend(loc="upper right", fontsize=8, borderaxespad=0)
    curves = {
        "ROC": metrics.roc_curve,
        "calibration": metrics.calibration_curve,
        "net benefit of the score": zip(thresholds, model_benefit, strict=True),
        "net benefit of acting on everyone": zip(thresholds, treat_all_benefit, strict=True),
    }
    rows = [(name, *point) for name, curve in curves.items() for point in curve]
    return Plot(figure, pd.DataFrame(rows, columns=["curve", "x", "y"]))


def plot_permutations(table: pd.DataFrame | None) -> Plot | None:
    """Plot the null distribution of the AUROC. The first row of `table` is the observed run."""
    if table is None:
        return None
    figure, [axes] = create_panels([""], 5.5, 2.4)
    observed_auroc, *null_aurocs = table["auroc"]
    axes.hist(null_aurocs, color=GREY, label="Shuffled labels")
    axes.axvline(observed_auroc, color=BLUE, label="Real labels")
    axes.set(xlabel="AUROC within sites", ylabel="Runs")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return Plot(figure, table)


def plot_learning_curves(histories: list[TrainingHistory]) -> Plot | None:
    """Plot each fold's curves, and mark the final model's best round."""
    final_history = histories[-1]
    names = [name for name, curve in final_history.curves.items() if len(curve) > 1]
    if not names:
        return None
    figure, panels = create_panels([name[0].upper() + name[1:] for name in names], 3.2, 2.6)
    for axes, name in zip(panels, names, strict=True):
        for history in histories:
            if curve := history.curves.get(name):
                colour, line_width = (BLUE, 1.6) if history is final_history else (GREY, 0.7)
                axes.plot(*np.transpose(curve), color=colour, linewidth=line_width)
        if final_history.best_round:
            axes.axvline(final_history.best_round, color=BLACK, linestyle=":", linewidth=0.9)
        axes.set(xlabel="Round", xlim=(0, final_history.rounds * 1.03))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    rows = [
        (history.fold, name, *point, point[0] == history.best_round)
        for history in histories
        for name in names
        for point in history.curves.get(name, ())
    ]
    return Plot(figure, pd.DataFrame(rows, columns=["model", "curve", "round", "value", "kept"]))


def plot_site_effects(effects: dict[str, SiteEffect]) -> Plot | None:
    """Plot each feature block's ω² before and after harmonisation."""
    if not effects:
        return None
    figure, [axes] = create_panels([""], 7, 0.8 + 0.42 * len(effects))
    positions = np.arange(len(effects))
    for offset, stage, colour in ((-0.19, "before", GREY), (0.19, "after", BLUE)):
        fractions = [getattr(effect, stage) for effect in effects.values()]
        bars = axes.barh(
            positions + offset, fractions, 0.36, color=colour, label=stage.capitalize()
        )
        axes.bar_label(bars, [f"{fraction:.1%}" for fraction in fractions], padding=3, fontsize=8)
    names = [name.replace("/edges", " connectivity").replace("/", " ") for name in effects]
    axes.set_yticks(positions, names)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlim=(0, max(axes.get_xlim()[1], 0.01)), xlabel="Fraction of variance between sites")
    axes.xaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), title="Harmonisation", alignment="left")
    rows = [{"block": name, **dump_by_alias(effect)} for name, effect in effects.items()]
    return Plot(figure, pd.DataFrame(rows))


def plot_score_by_severity(severity: ScoreBySeverity | None, task: TaskSettings) -> Plot | None:
    """Plot each class's mean probability by severity band, with 95% intervals."""
    if severity is None or not severity.groups:
        return None
    figure, [axes] = create_panels([""], 5.5, 3.1)
    for label, name, colour in ((0, task.negative_name, BLUE), (1, task.positive_name, RED)):
        if groups := [group for group in severity.groups if group.label == label]:
            correlation = severity.correlations.get(name)
            suffix = "" if correlation is None else f", r = {correlation:z.2f}".replace("-", "−")
            axes.errorbar(
                [group.severity for group in groups],
                [group.probability for group in groups],
                [Z_95 * group.standard_error for group in groups],
                fmt="o-",
                color=colour,
                markersize=4,
                linewidth=1,
                capsize=2,
                label=name + suffix,
            )
    axes.set(xlabel=f"Severity ({severity.column})", ylabel="Mean probability", ylim=(0, 1))
    axes.legend(loc="lower right")
    return Plot(figure, pd.DataFrame(map(dump_by_alias, severity.groups)))

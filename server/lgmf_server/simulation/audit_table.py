"""Run the membership inference audit and its non-private control, and print the table."""

from functools import partial

from lgmf_core.privacy_mode import PrivacyMode
from lgmf_core.study import Study
from lgmf_server.console import (
    SYNTHETIC_NOTICE,
    build_table,
    create_console,
    format_metric,
    show_progress_bar,
)
from lgmf_server.progress import Progress
from lgmf_server.simulation.membership_inference import MODEL_RELEASE, run_membership_inference
from lgmf_server.simulation.simulator import SiteLoaders, resolve_default_epsilon

HEADINGS = ("Release", "Attack AUROC", "Found at 1% false alarms", "Bound")


def print_audit(study: Study, loaders: SiteLoaders, repeat_count: int) -> None:
    """Attack every release of `study`. With an ε, also attack the same model without noise."""
    study = resolve_default_epsilon(study)
    run_count = 2 if study.epsilon else 1
    with show_progress_bar() as on_progress:

        def report_progress(run_index: int, activity: str, completed_fraction: float) -> None:
            on_progress(Progress(activity, (run_index + completed_fraction) / run_count))

        results = run_membership_inference(
            study, loaders, repeat_count, partial(report_progress, 0)
        )
        results[f"Model at ε = {study.epsilon:g}" if study.epsilon else "Model without noise"] = (
            results.pop(MODEL_RELEASE)
        )
        if study.epsilon:
            control = PrivacyMode.from_study(study).study.changed({"privacy.epsilon": "off"})
            control_results = run_membership_inference(
                control, loaders, repeat_count, partial(report_progress, 1), target_count=0
            )
            results["Model without noise (control)"] = control_results[MODEL_RELEASE]

    rows = [
        [name, format_metric(auroc), f"{recall:.1%}", format_metric(bound) if bound else "none"]
        for name, (auroc, recall, bound) in results.items()
    ]
    console = create_console()
    console.print(build_table(HEADINGS, rows))
    if not study.epsilon and study.has_prototypes:
        console.print("The prototypes' bound covers their aggregates, not the encoder's weights.")
    if next(iter(loaders.values()))().synthetic:
        console.print(SYNTHETIC_NOTICE)

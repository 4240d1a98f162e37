"""Write a study's outcome to its output directory, in files that only their owner can read."""

import json
import math
from functools import partial
from pathlib import Path
from urllib.parse import quote

import pandas as pd

from lgmf_core.support.spreadsheet import write_csv
from lgmf_core.support.storage import write_atomically
from lgmf_server.outcome import Outcome
from lgmf_server.report.methods import format_methods_text
lazy from lgmf_server.report.figures import render_figures
lazy from lgmf_server.report.page import render_report

MODEL_NAME, REPORT_NAME, METRICS_NAME = "model.safetensors", "report.html", "metrics.json"


def write_results(outcome: Outcome, output_directory: Path) -> str:
    """Write the model, the study file, the tables, the report and metrics.json, in that order.

    metrics.json is written last, so it lists every failed step and every other file.

    Returns:
        The report's HTML, or an empty string if writing the report failed.
    """
    writer = _ResultWriter(output_directory)
    if outcome.classification:
        outcome.model.save(output_directory / MODEL_NAME)
        writer.file_names.append(MODEL_NAME)
    writer.write_file("study.yaml", outcome.plan.reported_study.to_yaml())
    for name, table in outcome.tables.items():
        write_table = partial(writer.write_table, f"tables/{name}.csv", table)
        outcome.failures.run_step(f"writing {name}.csv", write_table)
    html = outcome.failures.run_step("the report", partial(_write_report, outcome, writer))
    metrics = _replace_non_finite(outcome.metrics() | {"files": sorted(writer.file_names)})
    writer.write_file(METRICS_NAME, json.dumps(metrics, indent=2))
    return html or ""


def _write_report(outcome: Outcome, writer: _ResultWriter) -> str:
    figures = render_figures(outcome)
    for name, (svg, table) in figures.items():
        # Atlas names come from the sites, so quote them to prevent path traversal.
        stem = quote(name.replace(" ", "-"), safe="")
        writer.write_file(f"figures/{stem}.svg", svg)
        writer.write_table(f"figures/{stem}.csv", table)
    writer.write_file("methods.txt", format_methods_text(outcome))
    html = render_report(outcome, figures)
    writer.write_file(REPORT_NAME, html)
    return html


class _ResultWriter:
    """Writes files under `directory`, and lists their relative paths in `file_names`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.file_names: list[str] = []

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        write_csv(table, self._directory / name, private=True, digits=7)
        self.file_names.append(name)

    def write_file(self, name: str, content: str | bytes) -> None:
        content = content.encode() if isinstance(content, str) else content
        write_atomically(self._directory / name, content, private=True)
        self.file_names.append(name)


def _replace_non_finite(value: object) -> object:
    """Replace NaN and infinity by None recursively, since either would make the JSON invalid."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""Summarise a site directory, and list every problem with its fix."""

import argparse
import os
import textwrap
from pathlib import Path

lazy from lgmf_core.cohort.problems import Problems, Severity, format_count
lazy from lgmf_core.cohort.reading import inspect_site
lazy from lgmf_core.cohort.validation.summary import (
    list_site_warnings,
    suggest_site_file,
    summarise_load_result,
)
lazy from lgmf_core.features.atlas_geometry import list_geometry_problems


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("site", metavar="SITE", type=Path, help="the site directory")
    parser.add_argument(
        "--all", action="store_true", help="list every problem, without grouping similar ones"
    )


def run_command(arguments: argparse.Namespace) -> int:
    """Print the site's summary and problems. Return 1 if any is an error, and otherwise 0."""

    result = inspect_site(arguments.site)
    summary = summarise_load_result(result)
    print(f"Site {result.site.name}{' (synthetic)' if result.site.synthetic else ''}")
    topic_width = max(map(len, summary))
    for topic, description in summary.items():
        print(f"  {topic:{topic_width}}  {description}")

    problems = Problems([*result.problems, *list_geometry_problems(result.site)])
    problems = problems.filter_by_severity(*Severity)
    problems = problems if arguments.all else problems.group_by_fix()
    errors = problems.filter_by_severity(Severity.ERROR)
    path_prefix = os.path.normpath(arguments.site.absolute()) + os.sep
    lines = [
        f"{problem.severity}: {str(problem).removeprefix(path_prefix)}" for problem in problems
    ]
    if not errors:  # Class counts are unknown until every subject can be read.
        lines += [f"{Severity.WARNING}: {warning}" for warning in list_site_warnings(result.site)]
    if lines:
        print("", *lines, sep="\n")
    if suggestion := suggest_site_file(arguments.site, errors):
        print("\nIf the files are as they should be, make site.yaml say this:\n")
        print(textwrap.indent(suggestion, "    "), end="")
    conclusion = "Fix the errors, then check again." if errors else "The site is ready."
    counts = (
        f"{format_count(len(errors), 'error')}, {format_count(len(lines) - len(errors), 'warning')}"
    )
    print(f"\n{counts}. {conclusion}")
    return 1 if errors else 0

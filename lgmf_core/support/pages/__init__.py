"""The base template, stylesheet and number filters that all HTML pages share."""

import functools
import math
from pathlib import Path
from typing import TypeGuard

import jinja2


def render_page(template: Path, **values: object) -> str:
    """Render `template` with `values` escaped. It may extend this package's `frame.html`."""
    return _get_environment(template.parent).get_template(template.name).render(values)


@functools.cache
def _get_environment(template_directory: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template_directory, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _format_number,
        "signed": _format_signed_number,
        "percent": _format_percent,
    }
    environment.filters |= {"p_value": _format_p_value}
    environment.tests["known"] = _is_known
    return environment


def _is_known(value: float | None) -> TypeGuard[float]:
    return value is not None and not math.isnan(value)


def _format_number(value: float | None, digits: int = 3, sign: str = "") -> str:
    if not _is_known(value):
        return "n/a"
    return f"{value:{sign}z,.{digits}f}".replace("-", "−").replace("inf", "∞")


def _format_signed_number(value: float | None, digits: int = 3) -> str:
    return _format_number(value, digits, "+")


def _format_percent(fraction: float | None, digits: int = 0) -> str:
    return f"{_format_number(100 * fraction, digits)}%" if _is_known(fraction) else "n/a"


def _format_p_value(p_value: float | None) -> str:
    return (
        "<\N{NO-BREAK SPACE}0.001"
        if _is_known(p_value) and p_value < 0.001
        else _format_number(p_value)
    )

"""This module writes reports. Each is one HTML page without scripts or outside files."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from selftaught.atomic import replacing
from selftaught.console import counted
from selftaught.reporting import charts, figures, headline, steps

FORMAT = 2  # of report.json
FIRST_LINE = "<!doctype html><!-- selftaught report -->"


def write_page(path: Path, runs: list[dict[str, Any]]) -> None:
    """Write the report of one or more runs, from the data in their `report.json`."""
    runs = [
        run | {"number": number, "headline": headline.headline_of(run), "given": steps.Command.parse(run["command"])}
        for number, run in enumerate(runs)
    ]
    render(path, "report.html.jinja", runs=runs, doubt=headline.doubt_about(runs))


def render(path: Path, template: str, **content: Any) -> None:
    """Fill a template with `content`, and write it under a first line that identifies it as a report."""
    page = _templates().get_template(template).render(**content)
    with replacing(path) as partial:
        partial.write_text(FIRST_LINE + page, encoding="utf-8", errors="replace")


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("selftaught.reporting"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["percent"] = lambda value: "" if value is None else f"{value:.1%}"
    templates.filters["whole"] = headline.whole_percent
    templates.filters["number"] = lambda value: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    templates.globals |= {"charts": charts, "figures": figures, "steps_after": steps.steps_after, "counted": counted}
    return templates
